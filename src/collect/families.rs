//! Which source serves which events.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::proc::{self, Resident};
use super::source::Source;
use super::{counters, ftrace, meminfo, sysfs};
use crate::catalog::{Event, PerfEvent, Probe};
use crate::plan::{self, Context, Findings, Wanted};

/// The latest frequency of each CPU in Hz, by its number. 0 where it is not known.
pub type Frequencies = Arc<[AtomicU64]>;

/// Events that are planned together. Counters come first, so that they are read nearest to their deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Hardware,
    Software,
    Sysfs,
    Ftrace,
    Meminfo,
    Resident,
}

impl Family {
    pub const ALL: [Family; 6] =
        [Family::Hardware, Family::Software, Family::Sysfs, Family::Ftrace, Family::Meminfo, Family::Resident];

    pub fn of(event: &Event) -> Family {
        match event.probe {
            Probe::Perf(PerfEvent::Software(_) | PerfEvent::Tracepoint { .. }) | Probe::BusyTime => Family::Software,
            Probe::Perf(_) => Family::Hardware,
            Probe::SysfsFrequency(_) | Probe::FrequencyCap | Probe::Temperature => Family::Sysfs,
            Probe::FtraceFrequency(_) => Family::Ftrace,
            Probe::Meminfo(_) => Family::Meminfo,
            Probe::ResidentMemory => Family::Resident,
        }
    }

    pub fn among(self, wanted: &[Wanted]) -> Vec<Wanted> {
        wanted.iter().filter(|one| Family::of(&one.event) == self).cloned().collect()
    }

    /// Grants or refuses each of this family's events among `wanted`, and gives their sources, not yet open.
    pub fn plan(
        self,
        context: &Context,
        wanted: &[Wanted],
        frequencies: &Frequencies,
        findings: &mut Findings,
    ) -> Vec<Box<dyn Source>> {
        let mut wanted = self.among(wanted);
        // ftrace has no period, and a limit on counters can be kept only by one set of turns.
        if self == Family::Ftrace || (self == Family::Hardware && context.request.counters.is_some()) {
            let shortest = wanted.iter().map(|one| one.period_ns).min().unwrap_or_default();
            wanted.iter_mut().for_each(|one| one.period_ns = shortest);
        }
        let mut sources = Vec::new();
        for period_ns in wanted.iter().map(|one| one.period_ns).collect::<BTreeSet<_>>() {
            let wanted: Vec<Wanted> = wanted.iter().filter(|one| one.period_ns == period_ns).cloned().collect();
            match self {
                Family::Hardware => {
                    sources.extend(counters::source(
                        context,
                        plan::plan_hardware(context, &wanted, findings),
                        period_ns,
                        findings,
                    ));
                }
                Family::Software => {
                    let running = &context.of_running_kernel();
                    let (plan, fallbacks) = plan::plan_software(running, &wanted, findings);
                    sources.extend(counters::source(running, plan, period_ns, findings));
                    sources.extend(proc::counters(context, &wanted, fallbacks, findings));
                }
                Family::Sysfs => sources.push(sysfs::plan(context, &wanted, frequencies, findings)),
                Family::Ftrace => sources.extend(ftrace::plan(context, &wanted, findings)),
                Family::Meminfo => sources.extend(meminfo::plan(context, &wanted, findings)),
                Family::Resident => sources.extend(Resident::plan(context, &wanted[0], findings)),
            }
        }
        sources
    }
}
