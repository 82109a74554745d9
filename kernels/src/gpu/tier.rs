//! Which cards the kernels run on, and which instructions they may use there.

use super::Vendor;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// Packed dot products, on every card.
    Portable,
    /// The portable tier in 48 KiB of shared memory.
    Pascal,
    /// The portable tier, with a prompt's matmuls and attention on the matrix units that RTX 20 has.
    Turing,
    /// NVIDIA's matrix units and asynchronous copies.
    Matrix,
    /// The matrix tier, with a prompt's matmuls on Hopper's `wgmma`.
    Warpgroup,
    /// The portable tier, with a prompt's matmuls on AMD's matrix units.
    Wmma11,
    /// The same with gfx12's fragments.
    Wmma12,
}

/// The tiers that a user allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tiers {
    All,
    /// Those that gaming cards have.
    UpToMatrix,
    UpToTuring,
    Portable,
}

impl Tier {
    /// The best one of an architecture such as `sm_86` or `gfx1031`.
    pub fn of(architecture: &str) -> Result<(Vendor, Tier)> {
        let refuse = |why: &str| Err(Error::Unsupported(format!("{architecture} {why}")));
        if let Some(Ok(capability)) = architecture.strip_prefix("sm_").map(str::parse::<u32>) {
            return match capability {
                ..61 => refuse("is too old: the kernels need sm_61 (GTX 10) or later; use --backend cpu"),
                61..70 => Ok((Vendor::Cuda, Tier::Pascal)),
                70..75 => Ok((Vendor::Cuda, Tier::Portable)),
                75..80 => Ok((Vendor::Cuda, Tier::Turing)),
                90 => Ok((Vendor::Cuda, Tier::Warpgroup)),
                80.. => Ok((Vendor::Cuda, Tier::Matrix)),
            };
        }
        // The last two digits are a minor version and a stepping, in hexadecimal.
        match architecture.strip_prefix("gfx").and_then(|number| u32::from_str_radix(number, 16).ok()) {
            Some(..0x1000) => refuse("has waves of 64 lanes, and the kernels need 32: an RDNA card; use --backend cpu"),
            Some(0x1010 | 0x1013) => refuse("has no packed dot products, which the kernels need; use --backend cpu"),
            Some(0x1011..0x1100) => Ok((Vendor::Hip, Tier::Portable)),
            Some(0x1100..0x1160) => Ok((Vendor::Hip, Tier::Wmma11)),
            Some(0x1200..0x1210) => Ok((Vendor::Hip, Tier::Wmma12)),
            _ => refuse("is no architecture that Strata knows, such as sm_86, gfx1030, gfx1151 or gfx1201"),
        }
    }

    pub(super) fn within(self, allowed: Tiers) -> Tier {
        match (self, allowed) {
            (Tier::Pascal, _) => Tier::Pascal,
            (_, Tiers::Portable) => Tier::Portable,
            (Tier::Warpgroup, Tiers::UpToMatrix) => Tier::Matrix,
            (Tier::Matrix | Tier::Warpgroup, Tiers::UpToTuring) => Tier::Turing,
            _ => self,
        }
    }

    pub(super) fn has_mma(self) -> bool {
        self == Tier::Turing || self.includes_matrix()
    }

    pub(super) fn includes_matrix(self) -> bool {
        matches!(self, Tier::Matrix | Tier::Warpgroup)
    }

    pub fn name(self) -> &'static str {
        match self {
            Tier::Portable | Tier::Pascal => "portable",
            Tier::Turing => "turing",
            Tier::Matrix => "matrix",
            Tier::Warpgroup => "warpgroup",
            Tier::Wmma11 | Tier::Wmma12 => "wmma",
        }
    }

    /// The kernels' constant `WMMA`.
    pub(super) fn wmma(self) -> u8 {
        match self {
            Tier::Portable | Tier::Pascal | Tier::Turing | Tier::Matrix | Tier::Warpgroup => 0,
            Tier::Wmma11 => 11,
            Tier::Wmma12 => 12,
        }
    }

    /// The shared memory that a block can have on every card of the tier.
    pub(super) fn shared_bytes(self) -> usize {
        match self {
            Tier::Pascal => 48 << 10,
            Tier::Matrix | Tier::Warpgroup => 99 << 10,
            _ => 64 << 10,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_architecture_gets_its_best_tier_or_the_reason_why_none() {
        use Tier::*;
        let tiers = ["sm_75", "sm_90", "sm_120", "gfx1012", "gfx1031", "gfx1151", "gfx1201"]
            .map(|name| Tier::of(name).unwrap().1);
        assert_eq!(tiers, [Turing, Warpgroup, Matrix, Portable, Portable, Wmma11, Wmma12]);
        let gaming = tiers.map(|tier| tier.within(Tiers::UpToMatrix));
        assert_eq!(gaming, [Turing, Matrix, Matrix, Portable, Portable, Wmma11, Wmma12]);
        let oldest = tiers.map(|tier| tier.within(Tiers::UpToTuring));
        assert_eq!(oldest, [Turing, Turing, Turing, Portable, Portable, Wmma11, Wmma12]);
        assert_eq!(
            ["sm_61", "sm_70"].map(|name| Tier::of(name).unwrap().1.within(Tiers::Portable)),
            [Pascal, Portable]
        );
        let refused =
            [("sm_60", "too old"), ("gfx90a", "64 lanes"), ("gfx1010", "dot products"), ("gfx1300", "no architecture")];
        for (name, reason) in refused {
            assert!(Tier::of(name).unwrap_err().to_string().contains(reason), "{name}");
        }
    }
}
