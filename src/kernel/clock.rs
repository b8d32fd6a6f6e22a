//! The kernel's clocks, in nanoseconds.

use rustix::time::{ClockId, Timespec, clock_getres, clock_gettime};

pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1_000_000_000;

fn nanoseconds(time: Timespec) -> i64 {
    time.tv_sec.saturating_mul(SECOND as i64).saturating_add(time.tv_nsec)
}

/// The time of every trace. It runs on through a suspend.
pub fn boottime_ns() -> u64 {
    nanoseconds(clock_gettime(ClockId::Boottime)) as u64
}

pub fn monotonic_ns() -> u64 {
    nanoseconds(clock_gettime(ClockId::Monotonic)) as u64
}

pub fn realtime_ns() -> i64 {
    nanoseconds(clock_gettime(ClockId::Realtime))
}

pub fn thread_cpu_ns() -> u64 {
    nanoseconds(clock_gettime(ClockId::ThreadCPUTime)) as u64
}

pub fn process_cpu_ns() -> u64 {
    nanoseconds(clock_gettime(ClockId::ProcessCPUTime)) as u64
}

/// The period of the scheduler's tick.
pub fn jiffy_ns() -> u64 {
    nanoseconds(clock_getres(ClockId::MonotonicCoarse)) as u64
}

/// The unit of the times in /proc.
pub fn procfs_tick_ns() -> u64 {
    SECOND / procfs::ticks_per_second()
}
