//! How a token is picked from a row of logits. Every back end follows these steps, so a seed means the same on each.

/// The token that a row of logits gives, or `None` if one of them is not finite: the weights are damaged, or a kernel is wrong.
pub type Picked = Option<u32>;

#[inline(always)]
pub(crate) fn all_finite(logits: &[f32]) -> bool {
    // With no early exit, this becomes vector code.
    logits.iter().fold(true, |all, logit| all & logit.is_finite())
}

/// Changes one token's logit: it is divided by `repeat_penalty` if positive and multiplied if not, then `offset` is
/// added. An offset of minus infinity bans the token.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Adjustment {
    pub token: u32,
    pub repeat_penalty: f32,
    pub offset: f32,
}

/// In order: the adjustments, the temperature, top-k, top-p, min-p, then the largest sum of scaled logit and
/// [`Sampling::noise`]. Tokens that tie at a cut are all kept, and the lower token wins a final tie.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// At most one for each token.
    pub adjustments: Vec<Adjustment>,
    /// 0 picks the largest logit.
    pub temperature: f32,
    /// 0 keeps all.
    pub top_k: u32,
    /// Keeps the fewest best tokens that hold this share of what top-k kept; 1 keeps all.
    pub top_p: f32,
    /// Keeps the tokens that are at least this many times as likely as the best; 0 keeps all.
    pub min_p: f32,
    /// Differs for every pick of a request.
    pub seed: u64,
}

impl Sampling {
    pub const GREEDY: Sampling =
        Sampling { adjustments: Vec::new(), temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 };

    /// Gumbel noise for one token, from SplitMix64's scrambler.
    pub fn noise(&self, token: u32) -> f32 {
        let mut bits = self.seed.wrapping_add((u64::from(token) + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        let uniform = ((bits >> 41) as f32 + 0.5) / (1 << 23) as f32;
        -(-uniform.ln()).ln()
    }
}
