//! Whether probes run with the CPU's share of experts. Behind an expert cache that share follows timing, and the CPU
//! rounds differently from the card, so two boots of one arm differ unless the card runs every expert.

use serde_json::Value;

use super::Profile;

/// For each arm, whether it and the baseline, which is the first, are compared with every expert on the card.
///
/// They are not if the share is what they differ in. Nor if one of them cannot be asked to: its noise must then be in
/// the floor too, or it would pass for a difference.
pub fn all_on_card(arms: &[Option<&Profile>]) -> Vec<bool> {
    let is_offered = arms.iter().flatten().any(|arm| arm.takes_all_on_card);
    let keeps_share = |arm: &Profile| arm.server.uses_cpu_share() && !arm.takes_all_on_card;
    let of_pair = |(baseline, arm): (&Profile, &Profile)| {
        let mut shares = baseline.server.cpu_shares().into_iter().zip(arm.server.cpu_shares());
        let differ = shares.any(|(theirs, ours)| theirs.zip(ours).is_some_and(|(theirs, ours)| theirs != ours));
        is_offered && !differ && !keeps_share(baseline) && !keeps_share(arm)
    };
    arms.iter().map(|&arm| arms[0].zip(arm).is_some_and(of_pair)).collect()
}

impl Profile {
    /// Adds `all_on_card` to a probe's body, if the server takes it.
    pub(super) fn place_experts(&self, mut body: Value, all_on_card: bool) -> Value {
        if self.takes_all_on_card {
            body["all_on_card"] = all_on_card.into();
        }
        body
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arm(shares: [&str; 2], has_cache: bool, takes_all_on_card: bool) -> Profile {
        let mut profile = Profile { takes_all_on_card, ..Profile::default() };
        let names = ["cpu_share", "prompt_cpu_share"].map(String::from);
        profile.server.settings.extend(names.into_iter().zip(shares.map(Value::from)));
        profile.server.memory.extend(has_cache.then(|| ("expert_cache.vram_bytes".into(), 1.into())));
        profile
    }

    #[test]
    fn only_a_share_that_differs_or_cannot_be_left_out_is_probed() {
        let auto = ["auto"; 2];
        let cached = arm(auto, true, true);
        for (other, on_card) in [
            (cached.clone(), true),
            (arm(auto, false, true), true),
            (arm(auto, false, false), true),
            (Profile::default(), true),
            (arm(["0"; 2], true, true), false),
            (arm(["auto", "0"], true, true), false),
            (arm(auto, true, false), false),
        ] {
            assert_eq!(all_on_card(&[Some(&cached), Some(&other)])[1], on_card, "{other:?}");
            assert_eq!(all_on_card(&[Some(&other), Some(&cached)])[1], on_card, "{other:?}");
        }
        assert_eq!(all_on_card(&[Some(&Profile::default()); 2]), [false; 2]);
    }
}
