//! Which format each tensor gets.
//!
//! The Flash-Next mixes have the published files' number of tensors in each format: ISTA-DASLab's GSQ-RCO releases and
//! Unsloth's UD-Q4_K_XL. Which layer has which format is not known, so the formats are spread evenly.

use anyhow::{Result, anyhow};
use strata_kernels::quant::Format::{self, *};

/// Formats, each with its share of a group of tensors.
#[derive(Clone)]
pub struct Pool(Vec<(Format, usize)>);

impl Pool {
    /// The format of the group's `index`-th tensor. The stride is coprime to every total, so a round hits each slot
    /// once.
    pub fn pick(&self, index: usize) -> Format {
        let total: usize = self.0.iter().map(|(_, share)| share).sum();
        let mut slots = self.0.iter().flat_map(|(format, share)| std::iter::repeat_n(*format, *share));
        slots.nth(index * 59 % total).expect("the slot is below the total")
    }
}

fn pool<const N: usize>(shares: [(Format, usize); N]) -> Pool {
    Pool(shares.into())
}

fn only(format: Format) -> Pool {
    pool([(format, 1)])
}

#[derive(Clone)]
pub struct Mix {
    pub name: &'static str,
    pub embedding: Format,
    pub head: Format,
    pub table: Format,
    pub router: Format,
    /// The format of the hyper-connections' two large matrices, and of `ple_value`.
    pub hyper_connection: Format,
    pub indexer: Format,
    /// The format of `hc_*_inject`, `ssm_alpha` and `ssm_beta`.
    pub gates: Format,
    pub dense: Pool,
    /// A shared expert's gate and up, where they are not counted with `dense`.
    pub shared_gate_up: Option<Pool>,
    pub shared_down: Pool,
    /// The gate and up matrices of the routed experts or the dense feed-forward block, by layer.
    pub gate_up: Pool,
    pub down: Pool,
}

impl Mix {
    /// The mix called `name` among those `published` for a shape, or else that format for all large matrices.
    pub fn find(published: Vec<Mix>, shape_name: &str, name: Option<&str>) -> Result<Mix> {
        let Some(name) = name else { return Ok(published.into_iter().next().unwrap_or(Mix::plain(Q8_0))) };
        let mix = published.iter().find(|mix| mix.name.eq_ignore_ascii_case(name)).cloned();
        mix.or_else(|| Format::from_name(name).map(Mix::plain)).ok_or_else(|| {
            let mixes = published.iter().map(|mix| mix.name).filter(|name| Format::from_name(name).is_none());
            let names: Vec<_> = mixes.chain(Format::ALL.iter().map(|format| format.name())).collect();
            anyhow!("unknown type {name:?} for {shape_name}; choose from {}", names.join(", "))
        })
    }

    fn plain(format: Format) -> Mix {
        let float = if format.is_quantized() { F32 } else { format };
        Mix {
            name: format.name(),
            embedding: format,
            head: format,
            table: format,
            router: F32,
            hyper_connection: format,
            indexer: float,
            gates: float,
            dense: only(format),
            shared_gate_up: None,
            shared_down: only(format),
            gate_up: only(format),
            down: only(format),
        }
    }
}

/// The mixes that small models are published in. In each such list the usual mix comes first.
pub fn q8_0_or_medium() -> Vec<Mix> {
    [vec![Mix::plain(Q8_0)], medium()].concat()
}

/// llama.cpp's Q4_K_M.
pub fn medium() -> Vec<Mix> {
    vec![Mix { name: "Q4_K_M", head: Q6_K, down: pool([(Q4_K, 1), (Q6_K, 1)]), ..Mix::plain(Q4_K) }]
}

pub fn unsloth_or_medium() -> Vec<Mix> {
    [vec![unsloth()], medium()].concat()
}

fn unsloth() -> Mix {
    Mix { name: "UD-Q4_K_XL", gate_up: only(Q4_K), down: only(Q5_K), ..Mix::plain(Q8_0) }
}

pub fn flash_next() -> Vec<Mix> {
    let ista = Mix {
        table: IQ4_NL,
        router: BF16,
        hyper_connection: BF16,
        indexer: BF16,
        gates: BF16,
        head: Q5_K,
        ..Mix::plain(Q2_0)
    };
    let q2_0 = Mix {
        embedding: Q3_K,
        dense: pool([(Q3_K, 67), (IQ4_XS, 42), (Q4_K, 28), (Q5_K, 11), (Q6_K, 9)]),
        shared_gate_up: Some(pool([(Q2_0, 42), (Q3_K, 23), (IQ4_XS, 14), (Q4_K, 10), (Q5_K, 4), (Q6_K, 3)])),
        shared_down: pool([(Q2_0, 16), (Q4_0, 16), (Q5_0, 7), (IQ4_NL, 7), (Q8_0, 2)]),
        ..ista.clone()
    };
    let iq3_xxs = Mix {
        name: "IQ3_XXS",
        embedding: IQ3_S,
        dense: pool([(Q6_K, 71), (IQ4_XS, 67), (IQ3_S, 55), (Q4_K, 45), (Q5_K, 14)]),
        shared_down: pool([(IQ4_NL, 40), (Q2_0, 8)]),
        gate_up: pool([(IQ3_S, 13), (IQ2_XS, 10), (IQ2_S, 10), (IQ2_XXS, 9), (IQ3_XXS, 6)]),
        down: pool([(Q2_0, 30), (IQ4_NL, 18)]),
        ..ista.clone()
    };
    let iq3_s = Mix {
        name: "IQ3_S",
        embedding: IQ4_XS,
        head: Q6_K,
        dense: pool([(Q6_K, 128), (Q4_K, 47), (IQ4_XS, 42), (Q5_K, 35)]),
        shared_down: pool([(IQ4_NL, 47), (Q8_0, 1)]),
        gate_up: pool([(IQ2_S, 20), (IQ3_XXS, 17), (IQ3_S, 10), (IQ4_XS, 1)]),
        down: pool([(IQ4_NL, 39), (Q2_0, 9)]),
        ..ista
    };
    // Only this release's experts are known; the rest follows its nearest neighbour in size.
    let iq2_xs = Mix { name: "IQ2_XS", gate_up: pool([(IQ2_S, 34), (IQ2_XXS, 11), (IQ1_M, 3)]), ..q2_0.clone() };
    let unsloth = Mix {
        table: IQ4_NL,
        indexer: BF16,
        gate_up: pool([(Q4_K, 47), (Q5_K, 1)]),
        down: pool([(Q5_1, 43), (Q8_0, 5)]),
        ..unsloth()
    };
    vec![q2_0, iq2_xs, iq3_xxs, iq3_s, unsloth]
}
