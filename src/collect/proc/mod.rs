//! What the kernel counts outside perf: in /proc, and for getrusage. On a stock phone these stand in for perf.

mod own;
mod resident;
mod system;
mod target;
mod tree;
mod watch;

pub use resident::Resident;
pub use system::busy_ticks;
pub use watch::TargetWatch;

use super::source::{Source, Usage, column, open_gap, start_row};
use crate::catalog::{PerfEvent, Probe};
use crate::machine::files::KeptFile;
use crate::plan::{Context, Fallback, Findings, Wanted};
use crate::request::Scope;
use crate::trace::journal::{Journal, StreamId};
use crate::trace::proto;

/// The sources of busy time, and of the software events that perf refuses.
pub fn counters(
    context: &Context,
    wanted: &[Wanted],
    fallbacks: Vec<Fallback>,
    findings: &mut Findings,
) -> Vec<Box<dyn Source>> {
    let busy = wanted.iter().find(|one| one.event.probe == Probe::BusyTime);
    let (of_system, of_target) =
        if context.is_system_wide() { (fallbacks, Vec::new()) } else { (Vec::new(), fallbacks) };
    let of_target = match context.request.scope.as_built() {
        _ if of_target.is_empty() => None,
        Scope::OwnProcess => Some(own::plan(of_target, findings)),
        _ => target::plan(context, of_target, findings),
    };
    system::plan(context, busy, of_system, findings).into_iter().chain(of_target).collect()
}

impl Usage {
    fn of(&self, wanted: &Wanted) -> i64 {
        match wanted.event.perf() {
            Some(&PerfEvent::PAGE_FAULTS) => self.minor_faults + self.major_faults,
            Some(&PerfEvent::MINOR_FAULTS) => self.minor_faults,
            Some(&PerfEvent::MAJOR_FAULTS) => self.major_faults,
            Some(&PerfEvent::CONTEXT_SWITCHES) => self.context_switches,
            _ => self.cpu_ns,
        }
    }

    fn zip(self, other: Usage, combine: impl Fn(i64, i64) -> i64) -> Usage {
        Usage {
            cpu_ns: combine(self.cpu_ns, other.cpu_ns),
            minor_faults: combine(self.minor_faults, other.minor_faults),
            major_faults: combine(self.major_faults, other.major_faults),
            context_switches: combine(self.context_switches, other.context_switches),
        }
    }

    fn plus(self, other: Usage) -> Usage {
        self.zip(other, i64::saturating_add)
    }

    fn minus(self, other: Usage) -> Usage {
        self.zip(other, i64::saturating_sub)
    }
}

/// A stream of the wanted parts of a `Usage`.
struct UsageStream {
    id: StreamId,
    /// The latest row. Files are not read at one instant, so a sum may fall short for a moment, and is then held.
    written: Usage,
    row: Vec<i64>,
}

impl UsageStream {
    /// `whose` has the source and the task.
    fn define(
        wanted: &[Wanted],
        whose: proto::Stream,
        start_ns: u64,
        start: Usage,
        journal: &mut Journal,
    ) -> UsageStream {
        let row: Vec<i64> = wanted.iter().map(|one| start.of(one)).collect();
        let columns = wanted.iter().map(|one| column(one, None, 1)).collect();
        let id = journal.define(proto::Stream {
            columns,
            start: start_row(start_ns, &row),
            period_ns: wanted[0].period_ns,
            ..whose
        });
        UsageStream { id, written: start, row }
    }

    fn write(&mut self, wanted: &[Wanted], time_ns: u64, usage: Usage, journal: &mut Journal) {
        self.written = self.written.zip(usage, i64::max);
        self.row.iter_mut().zip(wanted).for_each(|(value, one)| *value = self.written.of(one));
        journal.push(self.id, time_ns, &self.row);
    }
}

/// Grants the events from `source`, and says once why perf does not give them.
fn grant(fallbacks: Vec<Fallback>, source: proto::Source, findings: &mut Findings) -> Vec<Wanted> {
    if let Some(first) = fallbacks.first() {
        let names: Vec<String> = fallbacks.iter().map(|fallback| fallback.wanted.event.name()).collect();
        findings.note(format!("from {}, not perf: {}: {}", source.name(), names.join(", "), first.refused.reason));
    }
    fallbacks.into_iter().map(|fallback| fallback.wanted).inspect(|wanted| findings.grant(wanted, source)).collect()
}

fn describe(source: &str, wanted: &[Wanted]) -> Vec<String> {
    use super::source::{every, named};
    vec![format!("{source}, {}: {}", every(wanted[0].period_ns), named(wanted.iter().map(|one| one.position)))]
}

/// Opens the files of tasks. One that has ended is no failure; any other, such as too many descriptors, is kept.
#[derive(Default)]
struct Opener {
    failure: Option<std::io::Error>,
    has_warned: bool,
}

impl Opener {
    fn open(&mut self, path: &std::path::Path) -> Option<KeptFile> {
        let keep = |error: std::io::Error| {
            if !matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) {
                self.failure = Some(error);
            }
        };
        KeptFile::open(path).map_err(keep).ok()
    }

    /// Marks a gap if a file could not be opened since the last call.
    fn report(&mut self, now_ns: u64, streams: impl Iterator<Item = StreamId>, journal: &mut Journal) {
        let Some(error) = self.failure.take() else { return };
        let detail = format!("some of the target's threads or processes are left out: {error}");
        if !std::mem::replace(&mut self.has_warned, true) {
            log::warn!("{detail}");
        }
        journal.gap(open_gap(proto::gap::Cause::NotAttached, now_ns, streams.collect(), detail));
    }
}
