//! What the kernel has counted since power-on, as one row that reaches back to time 0.

use std::fs::File;
use std::io::{self, Read};

use rustix::fs::{Mode, OFlags, openat};

use crate::catalog::{PerfEvent, Probe};
use crate::collect::Now;
use crate::collect::proc::busy_ticks;
use crate::collect::source::{column, start_row};
use crate::kernel::clock::procfs_tick_ns;
use crate::machine::cpus::parse_list;
use crate::machine::files::{Root, keyed_number, mount_privately, names_in};
use crate::plan::{Context, Wanted};
use crate::trace::journal::Journal;
use crate::trace::limits;
use crate::trace::proto::{self, Source, event::Kind};
use crate::units::cpu_list;

const POLICIES: &str = "sys/devices/system/cpu/cpufreq";
const RESIDENCY: &str = "CPU_FREQ_RESIDENCY";

/// A file of procfs, which root can read before it is mounted.
pub fn kernel_file(root: &Root, name: &str) -> io::Result<String> {
    root.text(&format!("proc/{name}")).or_else(|error| {
        let proc = root.is_real().then(|| mount_privately("proc")).and_then(Result::ok).ok_or(error)?;
        let mut text = String::new();
        File::from(openat(proc, name, OFlags::CLOEXEC, Mode::empty())?).read_to_string(&mut text)?;
        Ok(text)
    })
}

fn write_row(source: Source, cells: Vec<(proto::Column, i64)>, now: Now, journal: &mut Journal) {
    if !cells.is_empty() {
        let (columns, values): (Vec<_>, Vec<_>) = cells.into_iter().unzip();
        let (source, start) = (source.into(), start_row(0, &vec![0; values.len()]));
        let stream = journal.define(proto::Stream { source, columns, start, period_ns: now.ns, ..Default::default() });
        journal.push(stream, now.ns, &values);
        journal.end_stream(stream);
    }
}

/// For those of `wanted` that /proc counts. Their own sources count from `now`.
pub fn write_counts(context: &Context, wanted: &[Wanted], now: Now, journal: &mut Journal) {
    let is_whole = |one: &&Wanted| journal.header.events[one.position as usize].name == one.event.base_name;
    let counters = wanted.iter().filter(|one| one.event.kind() == Kind::Counter);
    let wanted: Vec<&Wanted> = counters.filter(is_whole).collect();
    if wanted.is_empty() || !context.is_system_wide() {
        return;
    }
    let [stat, vmstat] = ["stat", "vmstat"].map(|name| kernel_file(&context.machine.root, name).unwrap_or_default());
    let faults = |key| keyed_number(vmstat.as_bytes(), key);
    let of_machine = |one: &&Wanted| {
        let count = match *one.event.perf()? {
            PerfEvent::PAGE_FAULTS => faults("pgfault"),
            PerfEvent::MINOR_FAULTS => faults("pgfault")?.checked_sub(faults("pgmajfault")?),
            PerfEvent::MAJOR_FAULTS => faults("pgmajfault"),
            PerfEvent::CONTEXT_SWITCHES => keyed_number(stat.as_bytes(), "ctxt"),
            _ => None,
        };
        Some((column(one, None, 1), count?))
    };
    write_row(Source::Procfs, wanted.iter().filter_map(of_machine).collect(), now, journal);
    for (cpu, ticks) in busy_ticks(stat.as_bytes()) {
        let of_cpu = |one: &&Wanted| match &one.event.probe {
            Probe::BusyTime => Some((column(one, Some(cpu), procfs_tick_ns()), ticks)),
            Probe::Perf(event) if event.is_clock() => Some((column(one, Some(cpu), 1), now.monotonic_ns() as i64)),
            _ => None,
        };
        write_row(Source::Procfs, wanted.iter().filter_map(of_cpu).collect(), now, journal);
    }
}

/// How long each policy has spent at each frequency, unless the kernel has traced every change.
pub fn write_residency(context: &Context, wanted: &[Wanted], now: Now, journal: &mut Journal) {
    let is_frequency = |one: &Wanted| matches!(one.event.probe, Probe::SysfsFrequency(_) | Probe::FtraceFrequency(_));
    let reaches_back = |stream: &proto::Stream| stream.source() == Source::Ftrace && stream.start[0] < now.ns as i64;
    if !wanted.iter().any(is_frequency) || journal.open_streams().any(reaches_back) {
        return;
    }
    let (root, event, mut cells) = (&context.machine.root, journal.header.events.len() as u32, Vec::new());
    for policy in names_in(&root.path(POLICIES)).unwrap_or_default() {
        let text = |file: &str| root.text(&format!("{POLICIES}/{policy}/{file}")).unwrap_or_default();
        let Some(cpus) = parse_list(&text("related_cpus")) else { continue };
        for (khz, ticks) in text("stats/time_in_state").lines().filter_map(|line| line.split_once(' ')) {
            if let (Ok(khz), Ok(ticks @ 1..)) = (khz.parse::<u32>(), ticks.parse::<i64>()) {
                let label = format!("cpus {} at {khz} kHz", cpu_list(&cpus));
                cells.push((proto::Column { event, multiplier: procfs_tick_ns(), label, ..Default::default() }, ticks));
            }
        }
    }
    if cells.is_empty() {
        return;
    }
    let event =
        proto::Event { id: None, name: RESIDENCY.to_owned(), unit: "ns".to_owned(), kind: Kind::Counter.into() };
    journal.header.events.push(event);
    // The other sources have taken time to start.
    let now = Now { ns: context.kernel.boottime_ns(), ..now };
    cells.chunks(limits::COLUMNS_IN_STREAM).for_each(|cells| write_row(Source::Sysfs, cells.to_vec(), now, journal));
}
