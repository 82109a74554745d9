//! One layer's KV pages: `[pages, kv_heads, (keys, values), PAGE_TOKENS]` rows of a head's width.

use half::f16;

use crate::Result;
use crate::backend::{KvType, Limits, PAGE_TOKENS};
use crate::cpu::layouts::GROUP;
use crate::cpu::math::F16_LIMIT;
use crate::cpu::memory::{Aligned, Disjoint};
use crate::cpu::simd::Floats;
use crate::network::Attention;

/// The bytes of 32 values: f16s, or an f16 scale and int8s.
pub(super) const fn group_bytes(int8: bool) -> usize {
    if int8 { 2 + GROUP } else { 2 * GROUP }
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub int8: bool,
    pub head_width: usize,
    pub row_bytes: usize,
    kv_heads: usize,
}

impl Shape {
    fn of(op: &Attention, limits: &Limits) -> Shape {
        let int8 = limits.kv == KvType::Int8;
        let &Attention { head_width, kv_heads, .. } = op;
        Shape { int8, head_width, row_bytes: head_width / GROUP * group_bytes(int8), kv_heads }
    }

    fn page_bytes(&self) -> usize {
        2 * self.kv_heads * PAGE_TOKENS * self.row_bytes
    }

    /// Where a position's key starts.
    #[inline(always)]
    pub fn key_offset(&self, pages: &[u32], head: usize, position: usize) -> usize {
        let run = pages[position / PAGE_TOKENS] as usize * self.kv_heads + head;
        (2 * run * PAGE_TOKENS + position % PAGE_TOKENS) * self.row_bytes
    }

    /// From a key to its value.
    #[inline(always)]
    pub fn value_distance(&self) -> usize {
        PAGE_TOKENS * self.row_bytes
    }
}

pub(in crate::cpu) struct KvCache {
    pub(super) shape: Shape,
    pub(super) bytes: Aligned<u8>,
}

impl KvCache {
    pub fn bytes(op: &Attention, limits: &Limits) -> usize {
        Shape::of(op, limits).page_bytes().saturating_mul(limits.pages)
    }

    pub fn new(op: &Attention, limits: &Limits) -> Result<KvCache> {
        let bytes = Aligned::try_zeroed(KvCache::bytes(op, limits), "one layer's KV cache")?;
        Ok(KvCache { shape: Shape::of(op, limits), bytes })
    }

    pub fn page(&mut self, page: usize) -> &mut [u8] {
        let page_bytes = self.shape.page_bytes();
        &mut self.bytes[page * page_bytes..][..page_bytes]
    }

    pub fn copy_page(&mut self, from: usize, to: usize) {
        let page_bytes = self.shape.page_bytes();
        self.bytes.copy_within(from * page_bytes..(from + 1) * page_bytes, to * page_bytes);
    }

    pub(super) fn writer(&mut self) -> Writer<'_> {
        Writer { shape: self.shape, bytes: Disjoint::new(&mut self.bytes) }
    }
}

/// Vector `index` of a row's group `group`.
///
/// # Safety
/// The row must have that group, and `index` must be below `32 / F::LANES`.
#[inline(always)]
pub(super) unsafe fn read<F: Floats, const INT8: bool>(row: *const u8, group: usize, index: usize) -> F {
    // SAFETY: all that is read lies inside the group.
    unsafe {
        let group = row.add(group * group_bytes(INT8));
        match INT8 {
            true => F::read_i8(group.add(2 + index * F::LANES)) * F::splat_f16(group.cast::<u16>().read_unaligned()),
            false => F::read_f16(group.add(2 * index * F::LANES)),
        }
    }
}

pub(super) struct Writer<'a> {
    shape: Shape,
    bytes: Disjoint<'a, u8>,
}

impl Writer<'_> {
    /// Values beyond what the cache can hold saturate.
    ///
    /// # Safety
    /// No other thread may put the same head at the same place of a page.
    #[inline(always)]
    pub unsafe fn put<F: Floats>(&self, pages: &[u32], head: usize, position: usize, key: &[f32], value: &[f32]) {
        let start = self.shape.key_offset(pages, head, position);
        for (start, values) in [(start, key), (start + self.shape.value_distance(), value)] {
            // SAFETY: the caller has this row alone.
            let row = unsafe { self.bytes.part(start, self.shape.row_bytes) };
            if self.shape.int8 {
                row.as_chunks_mut().0.iter_mut().zip(values.as_chunks().0).for_each(|(to, from)| quantize(from, to));
            } else {
                for (to, from) in row.chunks_exact_mut(2 * F::LANES).zip(values.chunks_exact(F::LANES)) {
                    F::load(from).clamp(-F16_LIMIT, F16_LIMIT).store_f16(to);
                }
            }
        }
    }
}

#[inline(always)]
fn quantize(values: &[f32; GROUP], group: &mut [u8; group_bytes(true)]) {
    // By their bits, among which a NaN is the largest. No code can hold it, so the scale must.
    let largest = f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())));
    let scale = f16::from_f32((largest / 127.0).clamp(0.0, F16_LIMIT));
    let inverse = if scale == f16::ZERO { 0.0 } else { 1.0 / scale.to_f32() };
    group[..2].copy_from_slice(&scale.to_ne_bytes());
    for (code, value) in group[2..].iter_mut().zip(values) {
        *code = (value * inverse).round_ties_even() as i8 as u8;
    }
}
