//! Progress through a large file: a bar on a terminal, a line for every tenth in a log.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use indicatif::{DecimalBytes, HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

/// Smaller files are done before anyone could read about them.
const QUIET_BYTES: u64 = 32 << 20;

pub struct Progress {
    bar: ProgressBar,
    total: u64,
    logged_tenths: AtomicU64,
}

impl Progress {
    pub fn new(action: &str, file: &Path, total: u64) -> Progress {
        let template = "{msg} {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
        let bar = if total < QUIET_BYTES { ProgressBar::hidden() } else { ProgressBar::new(total) }
            .with_style(ProgressStyle::with_template(template).expect("the template is valid"))
            .with_message(format!("{action} {}", file.file_name().unwrap_or_default().display()))
            .with_finish(ProgressFinish::AndClear);
        Progress { bar, total, logged_tenths: AtomicU64::new(0) }
    }

    /// Starts from `done` bytes, which do not count towards the rate.
    pub fn restart_at(&self, done: u64) {
        self.bar.set_position(done);
        self.bar.reset_eta();
    }

    pub fn advance(&self, bytes: u64) {
        self.bar.inc(bytes);
        if self.bar.is_hidden() && self.total >= QUIET_BYTES {
            let tenths = self.bar.position() * 10 / self.total;
            if self.logged_tenths.fetch_max(tenths, Ordering::Relaxed) < tenths {
                let (rate, left) = (DecimalBytes(self.bar.per_sec() as u64), HumanDuration(self.bar.eta()));
                let (action, total) = (self.bar.message(), DecimalBytes(self.total));
                tracing::info!("{action}: {}% of {total}, {rate}/s, {left} left", tenths * 10);
            }
        }
    }
}
