//! Blocks to f32. Each function reads one block, and first names its fields; `d` is the block's f16 scale.

use half::{bf16, f16};

use super::{Format, grids};

impl Format {
    /// Decodes whole blocks to the very bits that ggml gives. Panics if the two lengths disagree.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        self.assert_blocks(bytes.len(), values.len());
        match self {
            Format::F32 => blocks(bytes, values, |bytes, [value]| *value = f32::from_le_bytes(*bytes)),
            Format::F16 => blocks(bytes, values, |bytes: &[u8; 2], [value]| *value = half(bytes, 0)),
            Format::BF16 => blocks(bytes, values, |bytes, [value]| *value = bf16::from_le_bytes(*bytes).to_f32()),
            Format::Q4_0 => blocks(bytes, values, q4_0),
            Format::Q4_1 => blocks(bytes, values, q4_1),
            Format::Q5_0 => blocks(bytes, values, q5_0),
            Format::Q5_1 => blocks(bytes, values, q5_1),
            Format::Q8_0 => blocks(bytes, values, q8_0),
            Format::Q2_0 => blocks(bytes, values, q2_0),
            Format::Q2_K => blocks(bytes, values, q2_k),
            Format::Q3_K => blocks(bytes, values, q3_k),
            Format::Q4_K => blocks(bytes, values, q4_k),
            Format::Q5_K => blocks(bytes, values, q5_k),
            Format::Q6_K => blocks(bytes, values, q6_k),
            Format::IQ1_S => blocks(bytes, values, iq1_s),
            Format::IQ1_M => blocks(bytes, values, iq1_m),
            Format::IQ2_XXS => blocks(bytes, values, iq2_xxs),
            Format::IQ2_XS => blocks(bytes, values, iq2_xs),
            Format::IQ2_S => blocks(bytes, values, iq2_s),
            Format::IQ3_XXS => blocks(bytes, values, iq3_xxs),
            Format::IQ3_S => blocks(bytes, values, iq3_s),
            Format::IQ4_NL => blocks(bytes, values, iq4_nl),
            Format::IQ4_XS => blocks(bytes, values, iq4_xs),
            Format::MXFP4 => blocks(bytes, values, mxfp4),
        }
    }

    pub(super) fn assert_blocks(self, bytes: usize, values: usize) {
        let whole = values.is_multiple_of(self.block_values()) && bytes == self.row_bytes(values);
        assert!(whole, "{bytes} bytes of {self} do not hold {values} values");
    }
}

fn blocks<const BYTES: usize, const VALUES: usize>(
    bytes: &[u8],
    values: &mut [f32],
    decode: impl Fn(&[u8; BYTES], &mut [f32; VALUES]),
) {
    for (block, values) in bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0) {
        decode(block, values);
    }
}

/// A block's values in numbered groups of `LENGTH`.
fn groups<const LENGTH: usize>(values: &mut [f32]) -> impl Iterator<Item = (usize, &mut [f32; LENGTH])> {
    values.as_chunks_mut().0.iter_mut().enumerate()
}

fn fill<const LENGTH: usize>(values: &mut [f32; LENGTH], value: impl Fn(usize) -> f32) {
    for (index, slot) in values.iter_mut().enumerate() {
        *slot = value(index);
    }
}

fn half(bytes: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([bytes[at], bytes[at + 1]]).to_f32()
}

/// `count` bits, from bit `first` on, of a little-endian number. They lie within two bytes.
fn bits(bytes: &[u8], first: usize, count: usize) -> usize {
    let pair = u16::from_le_bytes([bytes[first / 8], bytes[(first + count - 1) / 8]]);
    usize::from(pair >> (first % 8)) & ((1 << count) - 1)
}

/// Code `index` of fields that are `width` bits wide, where each run of `run` bytes first gives its lowest fields,
/// then the next higher ones, and so on.
fn planar(bytes: &[u8], run: usize, width: usize, index: usize) -> u8 {
    let (plane, planes) = (index / run, 8 / width);
    (bytes[plane / planes * run + index % run] >> (plane % planes * width)) & ((1 << width) - 1)
}

/// 32 values from 16 bytes: the low halves, then the high halves. `value` takes the index and the code.
fn nibbles(codes: &[u8], values: &mut [f32; 32], value: impl Fn(usize, u8) -> f32) {
    for (index, byte) in codes[..16].iter().enumerate() {
        values[index] = value(index, byte & 15);
        values[index + 16] = value(index + 16, byte >> 4);
    }
}

fn q4_0(block: &[u8; 18], values: &mut [f32; 32]) {
    let (d, codes) = (half(block, 0), &block[2..]);
    nibbles(codes, values, |_, code| d * (f32::from(code) - 8.0));
}

fn q4_1(block: &[u8; 20], values: &mut [f32; 32]) {
    let (d, least, codes) = (half(block, 0), half(block, 2), &block[4..]);
    nibbles(codes, values, |_, code| d * f32::from(code) + least);
}

fn q5_0(block: &[u8; 22], values: &mut [f32; 32]) {
    let (d, high, codes) = (half(block, 0), &block[2..6], &block[6..]);
    nibbles(codes, values, |index, code| d * (f32::from(code + 16 * planar(high, 1, 1, index)) - 16.0));
}

fn q5_1(block: &[u8; 24], values: &mut [f32; 32]) {
    let (d, least, high, codes) = (half(block, 0), half(block, 2), &block[4..8], &block[8..]);
    nibbles(codes, values, |index, code| d * f32::from(code + 16 * planar(high, 1, 1, index)) + least);
}

fn q8_0(block: &[u8; 34], values: &mut [f32; 32]) {
    let (d, codes) = (half(block, 0), &block[2..]);
    fill(values, |index| d * f32::from(codes[index] as i8));
}

fn q2_0(block: &[u8; 18], values: &mut [f32; 64]) {
    let (d, codes) = (half(block, 0), &block[2..]);
    fill(values, |index| d * (f32::from(planar(codes, 1, 2, index)) - 1.0));
}

fn q2_k(block: &[u8; 84], values: &mut [f32; 256]) {
    let (scales, codes, d, d_offset) = (&block[..16], &block[16..80], half(block, 80), half(block, 82));
    for (group, values) in groups::<16>(values) {
        let (scale, offset) = (d * f32::from(scales[group] & 15), d_offset * f32::from(scales[group] >> 4));
        fill(values, |index| scale * f32::from(planar(codes, 32, 2, 16 * group + index)) - offset);
    }
}

fn q3_k(block: &[u8; 110], values: &mut [f32; 256]) {
    let (high, low, d) = (&block[..32], &block[32..96], half(block, 108));
    let (low_scales, high_scales) = (&block[96..104], &block[104..108]);
    let code = |index| planar(low, 32, 2, index) + 4 * planar(high, 32, 1, index);
    for (group, values) in groups::<16>(values) {
        let scale = d * (f32::from(planar(low_scales, 8, 4, group) + 16 * planar(high_scales, 4, 2, group)) - 32.0);
        fill(values, |index| scale * (f32::from(code(16 * group + index)) - 4.0));
    }
}

/// Q4_K and Q5_K begin alike: two f16 factors, then a 6-bit scale and a 6-bit offset for each group of 32.
fn offset_groups(block: &[u8], values: &mut [f32; 256], code: impl Fn(usize) -> u8) {
    let (d, d_offset, scales, offsets, rest) = (half(block, 0), half(block, 2), &block[4..], &block[8..], &block[12..]);
    for (group, values) in groups::<32>(values) {
        let at = group % 4;
        let (scale, offset) = match group {
            0..4 => (scales[at] & 63, offsets[at] & 63),
            _ => ((rest[at] & 15) + 16 * (scales[at] >> 6), (rest[at] >> 4) + 16 * (offsets[at] >> 6)),
        };
        let (scale, offset) = (d * f32::from(scale), d_offset * f32::from(offset));
        fill(values, |index| scale * f32::from(code(32 * group + index)) - offset);
    }
}

fn q4_k(block: &[u8; 144], values: &mut [f32; 256]) {
    offset_groups(block, values, |index| planar(&block[16..], 32, 4, index));
}

fn q5_k(block: &[u8; 176], values: &mut [f32; 256]) {
    let (high, low) = (&block[16..48], &block[48..]);
    offset_groups(block, values, |index| planar(low, 32, 4, index) + 16 * planar(high, 32, 1, index));
}

fn q6_k(block: &[u8; 210], values: &mut [f32; 256]) {
    let (low, high, scales, d) = (&block[..128], &block[128..192], &block[192..208], half(block, 208));
    let code = |index| planar(low, 64, 4, index) + 16 * planar(high, 32, 2, index);
    for (group, values) in groups::<16>(values) {
        let scale = d * f32::from(scales[group] as i8);
        fill(values, |index| scale * (f32::from(code(16 * group + index)) - 32.0));
    }
}

/// Eight values of an IQ1 format: a point of -1, 0 and 1, moved by an eighth.
fn shifted_point(values: &mut [f32; 8], scale: f32, point: usize, downwards: bool) {
    let (point, shift) = (grids::IQ1_S[point].to_le_bytes(), if downwards { -0.125 } else { 0.125 });
    fill(values, |index| scale * (f32::from(point[index] as i8) + shift));
}

fn iq1_s(block: &[u8; 50], values: &mut [f32; 256]) {
    let (d, low, words) = (half(block, 0), &block[2..34], &block[34..]);
    for (group, values) in groups(values) {
        // 16 bits for 32 values: 3 high index bits for each point, 3 of scale, and the shift's sign.
        let word = &words[group / 4 * 2..];
        let point = usize::from(low[group]) + 256 * bits(word, group % 4 * 3, 3);
        shifted_point(values, d * odd(bits(word, 12, 3)), point, bits(word, 15, 1) == 1);
    }
}

fn iq1_m(block: &[u8; 56], values: &mut [f32; 256]) {
    let (low, high, words) = (&block[..32], &block[32..48], &block[48..]);
    // 16 bits for 64 values: four 3-bit scales, and a quarter of d.
    let d: usize = (0..4).map(|word| bits(words, 16 * word + 12, 4) << (4 * word)).sum();
    let d = f16::from_bits(d as u16).to_f32();
    for (group, values) in groups(values) {
        let scale = d * odd(bits(words, group / 8 * 16 + group % 8 / 2 * 3, 3));
        let point = usize::from(low[group]) + 256 * bits(high, 4 * group, 3);
        shifted_point(values, scale, point, bits(high, 4 * group + 3, 1) == 1);
    }
}

fn odd(code: usize) -> f32 {
    (2 * code + 1) as f32
}

/// Eight values of an IQ2 or IQ3 format: magnitudes in bytes, and a bit for each that negates it.
fn signed_point(values: &mut [f32; 8], scale: f32, magnitudes: u64, signs: u8) {
    let magnitudes = magnitudes.to_le_bytes();
    fill(values, |index| scale * f32::from(magnitudes[index]) * f32::from(1 - 2 * ((signs >> index) & 1) as i8));
}

/// The XXS formats spend 32 bits on 32 values: seven sign bits for every eight values, then four bits of scale.
fn scale_and_signs(word: &[u8], group: usize) -> (f32, u8) {
    (odd(bits(word, 28, 4)), grids::signs(bits(word, group % 4 * 7, 7) as u8))
}

fn iq2_xxs(block: &[u8; 66], values: &mut [f32; 256]) {
    let d = half(block, 0) / 8.0;
    for (group, values) in groups(values) {
        let (points, word) = block[2 + group / 4 * 8..].split_at(4);
        let (scale, signs) = scale_and_signs(word, group);
        signed_point(values, d * scale, grids::IQ2_XXS[usize::from(points[group % 4])], signs);
    }
}

fn iq2_xs(block: &[u8; 74], values: &mut [f32; 256]) {
    let (d, words, scales) = (half(block, 0) / 8.0, &block[2..66], &block[66..]);
    for (group, values) in groups(values) {
        let (point, signs) = (bits(words, 16 * group, 9), grids::signs(bits(words, 16 * group + 9, 7) as u8));
        signed_point(values, d * odd(bits(scales, group / 2 * 4, 4)), grids::IQ2_XS[point], signs);
    }
}

fn iq2_s(block: &[u8; 82], values: &mut [f32; 256]) {
    let (d, low, signs, high, scales) = (half(block, 0) / 8.0, &block[2..], &block[34..], &block[66..], &block[74..]);
    for (group, values) in groups(values) {
        let point = usize::from(low[group]) + 256 * bits(high, 2 * group, 2);
        signed_point(values, d * odd(bits(scales, group / 2 * 4, 4)), grids::IQ2_S[point], signs[group]);
    }
}

/// An IQ3 point has four values, so a group of eight takes two.
fn point_pair(group: usize, point: impl Fn(usize) -> u32) -> u64 {
    u64::from(point(2 * group)) | (u64::from(point(2 * group + 1)) << 32)
}

fn iq3_xxs(block: &[u8; 98], values: &mut [f32; 256]) {
    let (d, points, words) = (half(block, 0) / 4.0, &block[2..66], &block[66..]);
    for (group, values) in groups(values) {
        let (scale, signs) = scale_and_signs(&words[group / 4 * 4..], group);
        signed_point(values, d * scale, point_pair(group, |at| grids::IQ3_XXS[usize::from(points[at])]), signs);
    }
}

fn iq3_s(block: &[u8; 110], values: &mut [f32; 256]) {
    let (d, low, high, signs, scales) = (half(block, 0), &block[2..], &block[66..], &block[74..], &block[106..]);
    for (group, values) in groups(values) {
        let magnitudes = point_pair(group, |at| grids::IQ3_S[usize::from(low[at]) + 256 * bits(high, at, 1)]);
        signed_point(values, d * odd(bits(scales, group / 4 * 4, 4)), magnitudes, signs[group]);
    }
}

fn levels(codes: &[u8], values: &mut [f32; 32], scale: f32, levels: &[i8; 16]) {
    nibbles(codes, values, |_, code| scale * f32::from(levels[usize::from(code)]));
}

fn iq4_nl(block: &[u8; 18], values: &mut [f32; 32]) {
    levels(&block[2..], values, half(block, 0), &grids::IQ4_LEVELS);
}

fn iq4_xs(block: &[u8; 136], values: &mut [f32; 256]) {
    let (d, high_scales, low_scales, codes) = (half(block, 0), &block[2..4], &block[4..8], &block[8..]);
    for (group, values) in groups(values) {
        let scale = d * (f32::from(planar(low_scales, 1, 4, group) + 16 * planar(high_scales, 1, 2, group)) - 32.0);
        levels(&codes[16 * group..], values, scale, &grids::IQ4_LEVELS);
    }
}

fn mxfp4(block: &[u8; 17], values: &mut [f32; 32]) {
    // 2^(exponent - 128), by way of f64 because the two smallest are subnormal in f32.
    let scale = f64::from_bits((u64::from(block[0]) + 1023 - 128) << 52) as f32;
    levels(&block[1..], values, scale, &grids::MXFP4_LEVELS);
}
