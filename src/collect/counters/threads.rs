//! A target's threads, counted apart. The kernel cannot hand out counters at birth, so we look for new threads.

use std::collections::BTreeMap;
use std::io;

use super::site::Totals;
use super::subject::{Lane, Subject, has_ended};
use crate::collect::source::open_gap;
use crate::kernel::Options;
use crate::kernel::clock::{MILLISECOND, SECOND};
use crate::machine::processes::Thread;
use crate::plan::Context;
use crate::trace::journal::Journal;
use crate::trace::proto::{self, gap::Cause};

/// A thread most often takes its name just after its birth, and nobody can ask a dead one.
const YOUNG_NS: u64 = 100 * MILLISECOND;
/// How often to look for threads that have ended, and for the names of old ones.
const CENSUS_NS: u64 = SECOND;

struct Counted {
    /// `None` if it could not be opened.
    subject: Option<Subject>,
    found_ns: u64,
}

pub struct Threads {
    counted: BTreeMap<Thread, Counted>,
    /// What threads that have ended had counted, as `Subject::sums` lays it out.
    ended: Vec<Totals>,
    period_ns: u64,
    generation: u64,
    looked_ns: u64,
    census_ns: u64,
    has_warned: bool,
}

impl Threads {
    pub fn open(context: &Context, lanes: &[Lane], threads: &[Thread], enable_on_exec: bool) -> io::Result<Threads> {
        let mut counted = BTreeMap::new();
        for &thread in threads {
            match Subject::open(
                &*context.kernel,
                lanes,
                &[thread.tid],
                Options { enable_on_exec, ..Options::default() },
            ) {
                Err(error) if has_ended(&error) => {}
                subject => drop(counted.insert(thread, Counted { subject: Some(subject?), found_ns: 0 })),
            }
        }
        let ended =
            lanes.iter().flat_map(|lane| &lane.domain.groups).map(|members| Totals::zero(members.len())).collect();
        Ok(Threads { counted, ended, period_ns: 0, generation: 0, looked_ns: 0, census_ns: 0, has_warned: false })
    }

    pub fn start(&mut self, context: &Context, lanes: &[Lane], period_ns: u64, now_ns: u64, journal: &mut Journal) {
        (self.period_ns, self.looked_ns, self.census_ns) = (period_ns, now_ns, now_ns);
        for (&thread, Counted { subject, found_ns }) in &mut self.counted {
            if let Some(subject) = subject {
                // A command has yet to exec, and with that to take its name.
                *found_ns = if subject.starts_itself { now_ns } else { 0 };
                subject.start(lanes, &whose(context, thread, period_ns), now_ns, journal);
            }
        }
    }

    pub fn subjects(&self) -> impl Iterator<Item = &Subject> {
        self.counted.values().filter_map(|counted| counted.subject.as_ref())
    }

    pub fn subjects_mut(&mut self) -> impl Iterator<Item = &mut Subject> {
        self.counted.values_mut().filter_map(|counted| counted.subject.as_mut())
    }

    /// Writes each thread's row, and takes all that the threads have counted out of `whole`.
    pub fn sample(
        &mut self,
        lanes: &[Lane],
        now_ns: u64,
        is_last: bool,
        whole: Option<&mut Subject>,
        journal: &mut Journal,
    ) {
        for subject in self.subjects_mut() {
            if subject.read(lanes, now_ns, is_last, journal) {
                subject.write(now_ns, journal);
            }
        }
        if let Some(whole) = whole {
            whole.subtract(self.ended.iter());
            self.subjects().for_each(|subject| whole.subtract(subject.sums()));
        }
    }

    pub fn follow(&mut self, context: &Context, lanes: &[Lane], target: u32, now_ns: u64, journal: &mut Journal) {
        let looked_ns = std::mem::replace(&mut self.looked_ns, now_ns);
        let is_census = now_ns >= self.census_ns + CENSUS_NS;
        let generation = context.targets().generation();
        if std::mem::replace(&mut self.generation, generation) != generation || is_census {
            let threads = context.targets().threads_of(target);
            self.retire_all_but(&threads, lanes, now_ns, journal);
            for thread in threads {
                if !self.counted.contains_key(&thread) {
                    let subject = self.adopt(context, lanes, thread, looked_ns..now_ns, journal);
                    self.counted.insert(thread, Counted { subject, found_ns: now_ns });
                }
            }
        }
        for (&thread, Counted { subject, found_ns }) in &self.counted {
            if let Some(subject) = subject.as_ref().filter(|_| is_census || now_ns < found_ns + YOUNG_NS)
                && let Some(name) = context.targets().name_of(thread)
            {
                subject.rename(&name, journal);
            }
        }
        if is_census {
            self.census_ns = now_ns;
        }
    }

    fn retire_all_but(&mut self, alive: &[Thread], lanes: &[Lane], now_ns: u64, journal: &mut Journal) {
        self.counted.retain(|thread, counted| {
            let is_alive = alive.binary_search(thread).is_ok();
            if let Some(mut subject) = counted.subject.take_if(|_| !is_alive) {
                if subject.read(lanes, now_ns, true, journal) {
                    subject.write(now_ns, journal);
                }
                self.ended.iter_mut().zip(subject.sums()).for_each(|(ended, sum)| ended.add(sum, 1));
                subject.end(journal);
            }
            is_alive
        });
    }

    /// Software counts that a thread's own stream misses are in its process's. Hardware counts are lost, and marked.
    fn adopt(
        &mut self,
        context: &Context,
        lanes: &[Lane],
        thread: Thread,
        born: std::ops::Range<u64>,
        journal: &mut Journal,
    ) -> Option<Subject> {
        let loses_counts = lanes[0].domain.scheduled;
        match Subject::open(&*context.kernel, lanes, &[thread.tid], Options::default()) {
            Ok(mut subject) => {
                subject.start(lanes, &whose(context, thread, self.period_ns), born.end, journal);
                if loses_counts {
                    let gap = open_gap(
                        Cause::NotAttached,
                        born.start,
                        subject.streams().collect(),
                        "a thread ran before it was found",
                    );
                    journal.gap(proto::Gap { end_ns: Some(born.end), ..gap });
                }
                Some(subject)
            }
            Err(error) => {
                let detail = format!("cannot count thread {} apart: {error}", thread.tid);
                if !has_ended(&error) && !std::mem::replace(&mut self.has_warned, true) {
                    log::warn!("{detail}");
                }
                if loses_counts || !has_ended(&error) {
                    journal.gap(proto::Gap {
                        totals_kept: !loses_counts,
                        ..open_gap(Cause::NotAttached, born.start, Vec::new(), detail)
                    });
                }
                None
            }
        }
    }
}

fn whose(context: &Context, thread: Thread, period_ns: u64) -> proto::Stream {
    let task_name = context.targets().name_of(thread).unwrap_or_default();
    proto::Stream { pid: Some(thread.pid), tid: Some(thread.tid), task_name, period_ns, ..Default::default() }
}
