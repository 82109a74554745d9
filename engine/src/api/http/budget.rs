//! Lends requests their memory. When it runs short, the clients that sit on it lose it, and others wait a while.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::http::StatusCode;
use tokio::sync::Notify;

use super::client::{Client, Phase, Wait};
use crate::api::error::ApiError;

/// A client may hold memory that others need while it is quiet for this long. An eighth of the whole time of its transfer
/// counts as quiet, so that one that trickles cannot hold it for ever.
const GRACE: Duration = Duration::from_secs(2);
/// Once a lease has given back this much, the allocator is asked to return it to the system.
const TRIM_BYTES: usize = 32 << 20;

/// What a piece of a reply takes beside its contents.
pub const PIECE_BYTES: usize = 128;

pub struct Budget {
    capacity: usize,
    /// How long a request waits for memory.
    patience: Duration,
    accounts: Mutex<Accounts>,
    released: Notify,
}

#[derive(Default)]
struct Accounts {
    lent: usize,
    next_id: u64,
    holders: HashMap<u64, Holder>,
}

struct Holder {
    bytes: usize,
    client: Arc<Client>,
    /// The bytes that it has given back since the last trim.
    freed: usize,
    /// Since when it waits for more, and for how many bytes.
    wants: Option<(Instant, usize)>,
    evicted: bool,
}

/// One request's part of a [`Budget`], which goes back when this is dropped.
pub struct Lease {
    budget: Arc<Budget>,
    id: u64,
}

pub fn busy() -> ApiError {
    ApiError::new(StatusCode::TOO_MANY_REQUESTS, "other requests need the server's memory: try again")
}

impl Budget {
    pub fn new(capacity: usize, patience: Duration) -> Arc<Self> {
        Arc::new(Self { capacity, patience, accounts: Mutex::default(), released: Notify::new() })
    }

    fn accounts(&self) -> MutexGuard<'_, Accounts> {
        self.accounts.lock().expect("no holder panics")
    }

    pub fn lent(&self) -> usize {
        self.accounts().lent
    }

    /// An empty lease.
    pub fn lease(self: &Arc<Self>, client: Arc<Client>) -> Arc<Lease> {
        let mut accounts = self.accounts();
        accounts.next_id += 1;
        let id = accounts.next_id;
        accounts.holders.insert(id, Holder { bytes: 0, client, freed: 0, wants: None, evicted: false });
        Arc::new(Lease { budget: self.clone(), id })
    }
}

impl Accounts {
    fn holder(&mut self, id: u64) -> &mut Holder {
        self.holders.get_mut(&id).expect("a lease has its holder")
    }

    /// What those who have waited since before `time` ask for.
    fn wanted_before(&self, time: Instant) -> usize {
        self.holders.values().filter_map(|it| it.wants).filter(|&(since, _)| since < time).map(|(_, bytes)| bytes).sum()
    }

    /// Frees `shortfall` bytes for the lease `id`, if clients that keep the server waiting hold as much.
    fn make_room(&mut self, id: u64, shortfall: usize) {
        let on_its_way: usize = self.holders.values().filter(|it| it.evicted).map(|it| it.bytes).sum();
        let (now, own_bytes) = (Instant::now(), self.holder(id).bytes);
        let others = self.holders.iter_mut().filter(|(other, it)| **other != id && it.bytes > 0 && !it.evicted);
        let delay = |Wait { quiet, total }| quiet + total / 8;
        let mut slow: Vec<_> = others.filter_map(|(_, it)| Some((delay(it.client.wait(now)?), it))).collect();
        slow.sort_by_key(|(delay, holder)| Reverse(delay.as_millis() * holder.bytes as u128));
        let Some(mut missing @ 1..) = shortfall.checked_sub(on_its_way) else { return };
        if slow.iter().map(|(_, holder)| holder.bytes).sum::<usize>() < missing {
            return;
        }
        for (delay, holder) in &mut slow {
            // Those that come later cost less, and are not to pay for one whose time is not yet up.
            if missing == 0 || *delay < GRACE {
                break;
            }
            missing = missing.saturating_sub(holder.evict());
        }
        // Uploads that each wait for the others' memory would all starve, so the one that has come least far gives way.
        let stuck = |it: &Holder| it.wants.is_some() && it.bytes <= own_bytes && it.client.phase() == Phase::Body;
        let least = slow.into_iter().map(|(_, holder)| holder).filter(|it| stuck(it)).min_by_key(|it| it.bytes);
        if let Some(holder) = least.filter(|_| missing > 0) {
            holder.evict();
        }
    }
}

impl Holder {
    fn evict(&mut self) -> usize {
        self.evicted = true;
        self.client.evict();
        self.bytes
    }
}

impl Lease {
    /// Adds to the lease of a request that has not yet run. It must leave room for the replies of those that run, and for
    /// smaller requests: four times its size, up to an eighth of the budget. Its wait for memory counts from `since`.
    pub async fn admit(&self, bytes: usize, since: Instant) -> Result<(), ApiError> {
        self.take(bytes, since, |size| (4 * size).min(self.budget.capacity / 8)).await
    }

    /// Adds to the lease for a reply that is being made.
    pub async fn grow(&self, bytes: usize) -> Result<(), ApiError> {
        self.take(bytes, Instant::now(), |_| 0).await
    }

    /// `spare` gives what a lease of a certain size must leave free. Large requests go in turn, and small ones overtake.
    async fn take(&self, bytes: usize, since: Instant, spare: impl Fn(usize) -> usize) -> Result<(), ApiError> {
        loop {
            let released = self.budget.released.notified();
            {
                let mut accounts = self.budget.accounts();
                let is_large = bytes > self.budget.capacity / 8;
                let taken = accounts.lent + if is_large { accounts.wanted_before(since) } else { 0 };
                let holder = accounts.holder(self.id);
                let shortfall = (taken + bytes + spare(holder.bytes + bytes)).saturating_sub(self.budget.capacity);
                holder.wants = (shortfall > 0).then_some((since, bytes));
                if shortfall == 0 {
                    holder.bytes += bytes;
                    accounts.lent += bytes;
                    return Ok(());
                }
                if holder.evicted || since.elapsed() > self.budget.patience {
                    return Err(busy());
                }
                accounts.make_room(self.id, shortfall);
            }
            // No release tells that a client's grace has ended.
            let _ = tokio::time::timeout(GRACE / 10, released).await;
        }
    }

    /// Gives back all but `bytes`.
    pub fn keep(&self, bytes: usize) {
        self.give_back(|held| held.saturating_sub(bytes));
    }

    fn give_back(&self, part_of: impl FnOnce(usize) -> usize) {
        let mut accounts = self.budget.accounts();
        let holder = accounts.holder(self.id);
        let bytes = part_of(holder.bytes).min(holder.bytes);
        holder.bytes -= bytes;
        holder.freed += bytes;
        let trims = holder.freed >= TRIM_BYTES;
        if trims {
            holder.freed = 0;
        }
        accounts.lent -= bytes;
        drop(accounts);
        if trims {
            trim();
        }
        self.budget.released.notify_waiters();
    }

    /// A piece of a reply, which gives its size back once it has been sent.
    pub fn piece<T: bytemuck::Pod + Send>(self: &Arc<Self>, values: Vec<T>) -> Bytes {
        Bytes::from_owner(Piece { values, lease: self.clone() })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.keep(0);
        self.budget.accounts().holders.remove(&self.id);
    }
}

/// What [`Lease::piece`] gives back for these values.
pub fn piece_bytes<T>(values: &Vec<T>) -> usize {
    values.capacity() * size_of::<T>() + PIECE_BYTES
}

struct Piece<T> {
    values: Vec<T>,
    lease: Arc<Lease>,
}

impl<T: bytemuck::Pod> AsRef<[u8]> for Piece<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.values)
    }
}

impl<T> Drop for Piece<T> {
    fn drop(&mut self) {
        let bytes = piece_bytes(&std::mem::take(&mut self.values));
        self.lease.give_back(|_| bytes);
    }
}

/// glibc keeps what each thread has freed for that thread, so the peaks of all threads would add up.
fn trim() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        // SAFETY: the call takes the allocator's own locks, and touches only free memory.
        runtime.spawn_blocking(|| unsafe { libc::malloc_trim(0) });
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn large_requests_go_in_turn_and_small_ones_overtake() {
        let (budget, start) = (Budget::new(800, Duration::from_secs(600)), Instant::now());
        let [running, first, second, small] = [(); 4].map(|()| {
            let client = Arc::new(Client::new());
            client.enter(Phase::Reply);
            budget.lease(client)
        });
        running.admit(400, start).await.unwrap();
        let mut waiting = Box::pin(first.admit(600, start));
        assert!(waiting.as_mut().now_or_never().is_none());
        let later = start + Duration::from_millis(1);
        assert!(second.admit(200, later).now_or_never().is_none());
        small.admit(10, later).await.unwrap();
        drop(running);
        waiting.await.unwrap();
        assert_eq!(budget.lent(), 610);
    }
}
