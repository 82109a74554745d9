//! Processors with fast and slow cores. A job ends with its slowest task, so only the fast ones are used.

use std::collections::HashSet;
use std::sync::LazyLock;

/// A hardware thread.
#[derive(Clone, Copy)]
struct Processor {
    /// As the system's calls name it.
    id: u32,
    core: u32,
    is_fast: bool,
}

/// The fast ones that the process may use. Empty unless it may also use slow ones.
static FAST: LazyLock<Vec<Processor>> = LazyLock::new(|| fast_among(system::processors()));

fn fast_among(mut processors: Vec<Processor>) -> Vec<Processor> {
    let is_hybrid = processors.iter().any(|processor| !processor.is_fast);
    processors.retain(|processor| is_hybrid && processor.is_fast);
    processors
}

fn count_cores(processors: &[Processor]) -> usize {
    HashSet::<u32>::from_iter(processors.iter().map(|processor| processor.core)).len()
}

/// One for each physical core that the process may use, but for slow ones.
pub fn usual_threads() -> usize {
    let cores = if FAST.is_empty() { num_cpus::get_physical() } else { count_cores(&FAST) };
    cores.min(num_cpus::get())
}

/// Keeps this thread on the fast cores, and at full speed, if those have room for so many `threads`.
pub fn prefer_fast_cores(threads: usize) {
    system::forbid_throttling();
    if threads <= count_cores(&FAST) {
        system::confine_thread(&Vec::from_iter(FAST.iter().map(|processor| processor.id)));
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::fs::read_to_string;

    use super::Processor;

    /// Of a list such as `0-3,8`.
    pub fn holds(list: &str, id: u32) -> bool {
        list.trim().split(',').any(|run| {
            let (first, last) = run.split_once('-').unwrap_or((run, run));
            first.parse().is_ok_and(|first: u32| first <= id) && last.parse().is_ok_and(|last: u32| id <= last)
        })
    }

    /// Only Intel's hybrid chips have the first file.
    pub fn processors() -> Vec<Processor> {
        let Ok(fast) = read_to_string("/sys/devices/cpu_core/cpus") else { return Vec::new() };
        let status = read_to_string("/proc/self/status").unwrap_or_default();
        let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap_or_default();
        let processor = |id: u32| {
            let core = read_to_string(format!("/sys/devices/system/cpu/cpu{id}/topology/core_id")).ok()?;
            Some(Processor { id, core: core.trim().parse().ok()?, is_fast: holds(&fast, id) })
        };
        (0..libc::CPU_SETSIZE as u32).filter(|&id| holds(allowed, id)).filter_map(processor).collect()
    }

    pub fn confine_thread(ids: &[u32]) {
        // SAFETY: the set is plain data, and every id is below its size.
        unsafe {
            let mut set = std::mem::zeroed();
            ids.iter().for_each(|&id| libc::CPU_SET(id as usize, &mut set));
            libc::sched_setaffinity(0, size_of_val(&set), &set);
        }
    }

    pub fn forbid_throttling() {}
}

#[cfg(windows)]
mod system {
    use windows_sys::Win32::System::SystemInformation::{GetSystemCpuSetInformation, SYSTEM_CPU_SET_INFORMATION};
    use windows_sys::Win32::System::Threading::{
        GetCurrentProcess, GetCurrentThread, SetThreadInformation, SetThreadSelectedCpuSets,
        THREAD_POWER_THROTTLING_CURRENT_VERSION, THREAD_POWER_THROTTLING_EXECUTION_SPEED,
        THREAD_POWER_THROTTLING_STATE, ThreadPowerThrottling,
    };

    use super::Processor;

    /// The fast ones are of the highest efficiency class.
    pub fn processors() -> Vec<Processor> {
        let (mut sets, mut bytes) = (vec![SYSTEM_CPU_SET_INFORMATION::default(); 1024], 0);
        let room = size_of_val(&sets[..]) as u32;
        // SAFETY: the buffer has this room, and its entries are plain data whose union has only one member.
        let sets: Vec<_> = unsafe {
            GetSystemCpuSetInformation(sets.as_mut_ptr(), room, &mut bytes, GetCurrentProcess(), 0);
            sets.iter()
                .take_while(|set| set.Size as usize == size_of_val(*set))
                .map(|set| set.Anonymous.CpuSet)
                .collect()
        };
        let fastest = sets.iter().map(|set| set.EfficiencyClass).max();
        let core = |group: u16, index: u8| u32::from(group) << 8 | u32::from(index);
        sets.iter()
            .map(|set| Processor {
                id: set.Id,
                core: core(set.Group, set.CoreIndex),
                is_fast: Some(set.EfficiencyClass) == fastest,
            })
            .collect()
    }

    pub fn confine_thread(ids: &[u32]) {
        // SAFETY: the call only reads these ids.
        unsafe { SetThreadSelectedCpuSets(GetCurrentThread(), ids.as_ptr(), ids.len() as u32) };
    }

    /// Windows slows down the threads of a program whose window is not in front.
    pub fn forbid_throttling() {
        let state = THREAD_POWER_THROTTLING_STATE {
            Version: THREAD_POWER_THROTTLING_CURRENT_VERSION,
            ControlMask: THREAD_POWER_THROTTLING_EXECUTION_SPEED,
            StateMask: 0,
        };
        let bytes = size_of_val(&state) as u32;
        // SAFETY: the call only reads this state, which is of the class that it is told.
        unsafe { SetThreadInformation(GetCurrentThread(), ThreadPowerThrottling, (&raw const state).cast(), bytes) };
    }
}

#[cfg(not(any(target_os = "linux", windows)))]
mod system {
    pub fn processors() -> Vec<super::Processor> {
        Vec::new()
    }

    pub fn confine_thread(_: &[u32]) {}

    pub fn forbid_throttling() {}
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn only_a_process_with_both_kinds_of_core_is_held_to_the_fast_ones() {
        // Six fast cores with two threads each, and eight slow ones.
        let fast_cores = |allowed: &str| {
            let processor = |id: u32| Processor {
                id,
                core: if id < 12 { id / 2 } else { id },
                is_fast: system::holds("0-11\n", id),
            };
            count_cores(&fast_among((0..20).filter(|&id| system::holds(allowed, id)).map(processor).collect()))
        };
        assert_eq!(["\t0-19", "0,2-3,15", "0-7", "12-19"].map(fast_cores), [6, 2, 0, 0]);
    }
}
