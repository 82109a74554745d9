//! Random weights in any format, for synthetic models and tests: random bytes, with chosen scales written over them.

use std::sync::OnceLock;

use fastrand::Rng;
use half::f16;

use super::Format;

/// Blocks draw their scale from this many, so that a kernel which reads the wrong block's scale gives a wrong result.
const SCALES: usize = 64;

impl Format {
    /// Writes valid blocks whose values have zero mean and the root mean square `rms`. Every code occurs, also those
    /// that no quantizer emits. Panics unless `bytes` is whole blocks.
    pub fn fill_random(self, bytes: &mut [u8], rms: f32, seed: u64) {
        assert!(bytes.len().is_multiple_of(self.block_bytes()), "{} bytes are not whole {self} blocks", bytes.len());
        // Forking scrambles the seed, since callers count theirs up.
        let mut rng = Rng::with_seed(seed).fork();
        match self {
            Format::F32 | Format::F16 | Format::BF16 => self.fill_floats(bytes, rms, &mut rng),
            Format::MXFP4 => fill_mxfp4(bytes, rms, &mut rng),
            _ => self.fill_blocks(bytes, rms / self.unit_rms(), &mut rng),
        }
    }

    fn fill_floats(self, bytes: &mut [u8], rms: f32, rng: &mut Rng) {
        // The sum of four uniform 16-bit numbers is close enough to normal.
        let scale = rms * 3.0_f32.sqrt() / 65536.0;
        let mut buffer = [0.0; 256];
        for bytes in bytes.chunks_mut(self.row_bytes(buffer.len())) {
            let values = &mut buffer[..bytes.len() / self.block_bytes()];
            values.fill_with(|| {
                let parts: [i16; 4] = bytemuck::cast(rng.u64(..));
                scale * (parts.into_iter().map(i32::from).sum::<i32>() + 2) as f32
            });
            self.encode(values, bytes).expect("float formats can be written");
        }
    }

    /// The blocks' scales have either sign, and lie between 0.75 and 1.25 times `typical`.
    fn fill_blocks(self, bytes: &mut [u8], typical: f32, rng: &mut Rng) {
        let (at, offset_ratio) = self.scale_field();
        let fields: [[u8; 4]; SCALES] = std::array::from_fn(|index| {
            let d = typical * (0.75 + 0.5 * index as f32 / SCALES as f32) * if index % 2 == 0 { 1.0 } else { -1.0 };
            bytemuck::cast([d, d * offset_ratio.unwrap_or(0.0)].map(f16::from_f32))
        });
        // A piece at a time, so that the scales are written while it is in the cache.
        for piece in bytes.chunks_mut(256 * self.block_bytes()) {
            rng.fill(piece);
            for block in piece.chunks_exact_mut(self.block_bytes()) {
                let field = &fields[usize::from(rng.u8(..)) % SCALES];
                if self == Format::IQ1_M {
                    // Its scale is spread over the top four bits of four 16-bit words.
                    for word in 0..4 {
                        let byte = &mut block[at + 2 * word + 1];
                        *byte = (*byte & 15) | ((field[word / 2] >> (word % 2 * 4)) << 4);
                    }
                } else if offset_ratio.is_some() {
                    block[at..at + 4].copy_from_slice(field);
                } else {
                    block[at..at + 2].copy_from_slice(&field[..2]);
                }
            }
        }
    }

    /// Where a block's scale is, and, if a second f16 follows it, the ratio of the two that centres the values.
    fn scale_field(self) -> (usize, Option<f32>) {
        match self {
            Format::Q4_1 => (0, Some(-7.5)),
            Format::Q5_1 => (0, Some(-15.5)),
            Format::Q2_K => (80, Some(1.5)),
            Format::Q4_K => (0, Some(7.5)),
            Format::Q5_K => (0, Some(15.5)),
            Format::Q3_K => (108, None),
            Format::Q6_K => (208, None),
            Format::IQ1_M => (48, None),
            _ => (0, None),
        }
    }

    /// The root mean square of random blocks whose typical scale is 1, measured once.
    fn unit_rms(self) -> f32 {
        static MEASURED: [OnceLock<f32>; Format::ALL.len()] = [const { OnceLock::new() }; Format::ALL.len()];
        *MEASURED[self as usize].get_or_init(|| {
            let mut values = vec![0.0; 1 << 18];
            let mut bytes = vec![0; self.row_bytes(values.len())];
            self.fill_blocks(&mut bytes, 1.0, &mut Rng::with_seed(0));
            self.decode(&bytes, &mut values);
            (values.iter().map(|&value| f64::from(value * value)).sum::<f64>() / values.len() as f64).sqrt() as f32
        })
    }
}

/// Its scales are powers of two, so blocks mix the two nearest in the proportion that gives `rms`.
fn fill_mxfp4(bytes: &mut [u8], rms: f32, rng: &mut Rng) {
    let level_squares: f32 = super::grids::MXFP4_LEVELS.iter().map(|&level| f32::from(level).powi(2)).sum();
    let scale = (rms / (level_squares / 16.0).sqrt()).max(f32::MIN_POSITIVE);
    let power = scale.log2().floor();
    let share_of_higher = ((scale / power.exp2()).powi(2) - 1.0) / 3.0;
    for block in bytes.chunks_exact_mut(Format::MXFP4.block_bytes()) {
        rng.fill(&mut block[1..]);
        block[0] = (power + 128.0) as u8 + u8::from(rng.f32() < share_of_higher);
    }
}
