//! Memory for activations. Fresh memory costs a page fault per 4 KiB, and the system's allocator
//! cannot reuse buffers whose sizes change with every batch.
//!
//! A buffer is cut from the first free range that holds it, and joins its free neighbours when it
//! is returned. So a pass touches little more than it has live at once, whatever came before.
#![allow(unsafe_code)] // Ranges of one slab are owned and freed apart, which slices cannot say.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;

/// In values of four bytes.
pub(super) const CACHE_LINE: usize = 16;

/// Makes room for `len` values that start on a cache line, and returns that start. The contents
/// may be lost.
pub(super) fn grow_aligned(buffer: &mut Vec<f32>, len: usize) -> usize {
    if buffer.len() < len + CACHE_LINE {
        *buffer = vec![0.0; len + CACHE_LINE];
    }
    buffer.as_ptr().align_offset(4 * CACHE_LINE).min(CACHE_LINE)
}

/// A handle to the memory, which is freed with the last one.
#[derive(Clone, Default)]
pub(super) struct Arena(Arc<Mutex<Slabs>>);

/// A slab's index, and an offset in it.
type Place = (usize, usize);

#[derive(Default)]
struct Slabs {
    /// Leaked boxes of zeros. Pages that are never written take no memory.
    slabs: Vec<NonNull<[f32]>>,
    /// The length of each free range. No two of them touch.
    free: BTreeMap<Place, usize>,
}

// SAFETY: the slabs are owned here, as boxes would be.
unsafe impl Send for Slabs {}

impl Slabs {
    /// Slabs double in size up to this many values, so that there are few ends to go unused.
    const LARGE: usize = 256 << 20;

    fn take(&mut self, len: usize) -> Place {
        let first = self.free.iter().find(|(_, room)| **room >= len);
        let ((slab, at), room) = match first {
            Some((&place, &room)) => (place, room),
            None => self.add_slab(len),
        };
        self.free.remove(&(slab, at));
        if room > len {
            self.free.insert((slab, at + len), room - len);
        }
        (slab, at)
    }

    fn add_slab(&mut self, len: usize) -> (Place, usize) {
        let so_far: usize = self.slabs.iter().map(|slab| slab.len()).sum();
        let (room, mut slab) = (len.max((4 * len).max(so_far).min(Self::LARGE)), Vec::new());
        let start = grow_aligned(&mut slab, room);
        self.slabs.push(Box::leak(slab.into_boxed_slice()).into());
        ((self.slabs.len() - 1, start), room)
    }

    fn give_back(&mut self, (slab, mut at): Place, mut len: usize) {
        len += self.free.remove(&(slab, at + len)).unwrap_or(0);
        let before = self.free.range((slab, 0)..(slab, at)).next_back();
        if let Some((&(_, start), room)) = before.filter(|&(place, room)| place.1 + room == at) {
            (at, len) = (start, len + room);
        }
        self.free.insert((slab, at), len);
    }
}

impl Drop for Slabs {
    fn drop(&mut self) {
        for slab in &self.slabs {
            // SAFETY: it came from a box, and no `Piece` is left, since each holds the arena.
            drop(unsafe { Box::from_raw(slab.as_ptr()) });
        }
    }
}

/// Whole cache lines, and at least one.
fn reserved(len: usize) -> usize {
    len.max(1).next_multiple_of(CACHE_LINE)
}

impl Arena {
    /// `len` arbitrary values that start on a cache line.
    pub fn take(&self, len: usize) -> Piece {
        let mut slabs = self.0.lock();
        let place = slabs.take(reserved(len));
        // SAFETY: a free range lies within its slab.
        let start = unsafe { slabs.slabs[place.0].cast::<f32>().add(place.1) };
        Piece { values: NonNull::slice_from_raw_parts(start, len), place, arena: self.clone() }
    }
}

/// Values that go back to their [`Arena`].
pub(super) struct Piece {
    values: NonNull<[f32]>,
    place: Place,
    arena: Arena,
}

// SAFETY: a piece alone has access to its range, as a box would.
unsafe impl Send for Piece {}
// SAFETY: as above.
unsafe impl Sync for Piece {}

impl Deref for Piece {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        // SAFETY: the range is initialized, is not free, and lives as long as `self.arena`.
        unsafe { self.values.as_ref() }
    }
}

impl DerefMut for Piece {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: as above, and `self` is borrowed mutably.
        unsafe { self.values.as_mut() }
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        self.arena.0.lock().give_back(self.place, reserved(self.values.len()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::kernels::random::derive;

    #[test]
    fn pieces_never_overlap_and_all_memory_comes_back() {
        let (arena, mut live) = (Arena::default(), Vec::<(Piece, f32)>::new());
        for step in 0..5000 {
            let draw = |what, bound: usize| derive(what, step) as usize % bound;
            if draw(0, 100) < 52 || live.is_empty() {
                let mut piece = arena.take(draw(1, 3000) >> draw(2, 12));
                assert!(piece.as_ptr().addr().is_multiple_of(64));
                piece.fill(step as f32);
                live.push((piece, step as f32));
            } else {
                let (piece, mark) = live.swap_remove(draw(3, live.len()));
                assert!(piece.iter().all(|&value| value == mark));
            }
        }
        drop(live);
        let Slabs { slabs, free } = &*arena.0.lock();
        assert!(slabs.iter().map(|slab| slab.len() - CACHE_LINE).eq(free.values().copied()));
    }

    #[test]
    fn a_thousand_passes_of_varying_lengths_touch_little_more_than_the_longest() {
        let (arena, mut ends) = (Arena::default(), BTreeMap::new());
        let widths = [58, 96, 2, 58, 58, 307, 2];
        for step in 0..1000 {
            let (rows, mut kept) = (1 + derive(7, step) as usize % 200, Vec::new());
            for &width in widths.iter().cycle().take(30 * widths.len()) {
                let pieces = [154, width].map(|width| arena.take(rows * width));
                for Piece { place: (slab, at), values, .. } in &pieces {
                    let end = ends.entry(*slab).or_insert(0);
                    *end = (at + values.len()).max(*end);
                }
                let [_passing, lasting] = pieces;
                kept.push(lasting);
            }
        }
        let (touched, live) =
            (ends.values().sum::<usize>(), 200 * 30 * widths.iter().sum::<usize>());
        assert!(touched < live + live / 8, "{touched} values were touched for {live}");
    }
}
