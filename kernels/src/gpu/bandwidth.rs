//! How fast a card's memory and its link are.

use std::time::{Duration, Instant};

use super::driver::Driver;
use crate::Result;
use crate::backend::Bandwidths;

/// Beyond any card's caches.
const BYTES: usize = 256 << 20;

pub fn measure(driver: &dyn Driver) -> Result<Bandwidths> {
    let (first, second, host) = (driver.allocate(BYTES)?, driver.allocate(BYTES)?, driver.allocate_pinned(BYTES)?);
    let best_rate = |bytes: usize, work: &dyn Fn() -> Result<()>| -> Result<f64> {
        let mut shortest = Duration::MAX;
        for _ in 0..5 {
            let start = Instant::now();
            work()?;
            driver.synchronize()?;
            shortest = shortest.min(start.elapsed());
        }
        Ok(bytes as f64 / shortest.as_secs_f64())
    };
    // SAFETY: all three ranges have just been allocated with this size, and no kernel knows of them.
    unsafe {
        let link = best_rate(BYTES, &|| driver.upload(first, host, BYTES))?;
        Ok(Bandwidths { link, vram: best_rate(2 * BYTES, &|| driver.copy(second, first, BYTES))? })
    }
}
