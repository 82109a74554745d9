//! Recent responses and their items, as JSON in memory, for clients that send an id in place of what it stands for.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock, Mutex};

use serde_json::Value;

use crate::api::shedding::{has_images, shed};

/// Of the shelves for items, for responses, and for responses with images. A response holds its whole conversation, so
/// on one shelf the large would push the small out.
const SHELF_BYTES: [usize; 3] = [16 << 20, 16 << 20, 64 << 20];
/// Beyond this, a response loses its oldest images, so that a next turn can still be parsed with it.
const LARGEST_RESPONSE_BYTES: usize = 14 << 20;
/// What an entry takes beside its JSON.
const ENTRY_BYTES: usize = 256;

pub const RESPONSE_PREFIX: &str = "resp_";

static SHELVES: LazyLock<[Mutex<Shelf>; 3]> = LazyLock::new(Default::default);

/// For a response's id, the list of its input and output items. For an item's id, that item.
pub fn find(id: &str) -> Option<Arc<str>> {
    SHELVES.iter().find_map(|shelf| shelf.lock().expect("no holder panics").find(id))
}

pub fn keep(id: &str, json: String) {
    let shelf = if id.starts_with(RESPONSE_PREFIX) { 1 + usize::from(has_images(json.as_bytes())) } else { 0 };
    SHELVES[shelf].lock().expect("no holder panics").keep(id, json.into(), SHELF_BYTES[shelf]);
}

/// A response's input as it is stored.
pub fn history(items: &[Value]) -> String {
    let json = serde_json::to_vec(items).expect("its keys are strings");
    String::from_utf8(shed(&json, LARGEST_RESPONSE_BYTES).concat()).expect("whole strings were replaced")
}

/// Drops what was used longest ago.
#[derive(Default)]
struct Shelf {
    /// By id: the count of uses at its last use, and its JSON.
    entries: HashMap<String, (u64, Arc<str>)>,
    by_last_use: BTreeMap<u64, String>,
    uses: u64,
    bytes: usize,
}

impl Shelf {
    fn find(&mut self, id: &str) -> Option<Arc<str>> {
        let (last_use, json) = self.entries.get_mut(id)?;
        self.uses += 1;
        let id = self.by_last_use.remove(&std::mem::replace(last_use, self.uses))?;
        self.by_last_use.insert(self.uses, id);
        Some(json.clone())
    }

    /// `id` must be new.
    fn keep(&mut self, id: &str, json: Arc<str>, capacity: usize) {
        if json.len() + ENTRY_BYTES > capacity {
            return;
        }
        self.uses += 1;
        self.bytes += json.len() + ENTRY_BYTES;
        self.entries.insert(id.into(), (self.uses, json));
        self.by_last_use.insert(self.uses, id.into());
        while self.bytes > capacity
            && let Some((_, oldest)) = self.by_last_use.pop_first()
        {
            self.bytes -= self.entries.remove(&oldest).map_or(0, |(_, json)| json.len() + ENTRY_BYTES);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_shelf_drops_what_was_used_longest_ago() {
        let (mut shelf, capacity) = (Shelf::default(), 2 * (ENTRY_BYTES + 1));
        shelf.keep("a", "1".into(), capacity);
        shelf.keep("b", "2".into(), capacity);
        shelf.find("a");
        shelf.keep("c", "3".into(), capacity);
        shelf.keep("huge", "4".repeat(capacity).into(), capacity);
        let found = ["a", "b", "c", "huge"].map(|id| shelf.find(id));
        assert_eq!(found, [Some("1".into()), None, Some("3".into()), None]);
    }
}
