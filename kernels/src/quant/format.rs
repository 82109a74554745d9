//! The tensor types of GGUF. Names, ids and block sizes are ggml's.

use std::fmt;

macro_rules! formats {
    ($($name:ident = $id:literal, $values:literal, $bytes:literal;)*) => {
        /// How a tensor's values are stored.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        pub enum Format {
            $($name,)*
        }

        impl Format {
            pub const ALL: &[Format] = &[$(Format::$name,)*];

            pub const fn name(self) -> &'static str {
                match self { $(Format::$name => stringify!($name),)* }
            }

            pub const fn ggml_id(self) -> u32 {
                match self { $(Format::$name => $id,)* }
            }

            pub const fn block_values(self) -> usize {
                match self { $(Format::$name => $values,)* }
            }

            pub const fn block_bytes(self) -> usize {
                match self { $(Format::$name => $bytes,)* }
            }
        }
    };
}

// Name = id, values per block, bytes per block.
formats! {
    F32 = 0, 1, 4;
    F16 = 1, 1, 2;
    BF16 = 30, 1, 2;
    Q4_0 = 2, 32, 18;
    Q4_1 = 3, 32, 20;
    Q5_0 = 6, 32, 22;
    Q5_1 = 7, 32, 24;
    Q8_0 = 8, 32, 34;
    Q2_0 = 42, 64, 18;
    Q2_K = 10, 256, 84;
    Q3_K = 11, 256, 110;
    Q4_K = 12, 256, 144;
    Q5_K = 13, 256, 176;
    Q6_K = 14, 256, 210;
    IQ1_S = 19, 256, 50;
    IQ1_M = 29, 256, 56;
    IQ2_XXS = 16, 256, 66;
    IQ2_XS = 17, 256, 74;
    IQ2_S = 22, 256, 82;
    IQ3_XXS = 18, 256, 98;
    IQ3_S = 21, 256, 110;
    IQ4_NL = 20, 32, 18;
    IQ4_XS = 23, 256, 136;
    MXFP4 = 39, 32, 17;
}

impl Format {
    pub fn from_ggml_id(id: u32) -> Option<Format> {
        Format::ALL.iter().copied().find(|format| format.ggml_id() == id)
    }

    /// Ignores case.
    pub fn from_name(name: &str) -> Option<Format> {
        Format::ALL.iter().copied().find(|format| format.name().eq_ignore_ascii_case(name))
    }

    pub const fn is_quantized(self) -> bool {
        self.block_values() > 1
    }

    /// `values` is a multiple of the block's length.
    pub const fn row_bytes(self, values: usize) -> usize {
        values / self.block_values() * self.block_bytes()
    }
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}
