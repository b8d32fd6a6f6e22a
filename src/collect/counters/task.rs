//! A target's counters: attaches to its processes as they come, and lets go as they end.

use std::io;

use super::subject::{Lane, Subject, has_ended};
use super::threads::Threads;
use crate::collect::source::{FLUSH_NS, Now, Source, Usage, open_gap};
use crate::error::{Error, Result};
use crate::kernel::clock::{self, MILLISECOND};
use crate::kernel::{Counter, Options};
use crate::machine::files::KeptFile;
use crate::machine::processes::{Stat, Target, Thread};
use crate::plan::{Context, CounterPlan, Findings};
use crate::request::Scope;
use crate::trace::journal::{Journal, StreamId};
use crate::trace::proto::{self, gap::Cause};

const ATTACH_ATTEMPTS: usize = 5;
/// How often to look for a new thread, or for an app that is not running.
pub const DISCOVERY_NS: u64 = 10 * MILLISECOND;
/// How often to look for further processes of an app that is running.
const APP_DISCOVERY_NS: u64 = 100 * MILLISECOND;
const DETACHED: &str = "the kernel took the counters off the target, as it does when one runs a set-user-id program";

struct Followed {
    target: Target,
    /// All its threads, and those yet to be born. With `threads`, its rows are what those leave over.
    whole: Option<Subject>,
    threads: Option<Threads>,
    /// Threads born during the attach, of which nothing says whether they inherited the counters.
    doubtful_threads: usize,
    stat: Option<KeptFile>,
    /// The counters' time and the process's own CPU ticks, when the former was first seen to stand still.
    stood_still: (u64, Option<i64>),
}

pub struct TaskCounters {
    context: Context,
    lanes: Vec<Lane>,
    trials: Vec<Box<dyn Counter>>,
    followed: Vec<Followed>,
    /// Processes that we may not count.
    refused: Vec<u32>,
    period_ns: u64,
    origin_ns: u64,
}

impl TaskCounters {
    pub fn new(context: &Context, plan: CounterPlan, period_ns: u64, findings: &mut Findings) -> TaskCounters {
        let lanes: Vec<Lane> = plan.domains.into_iter().flat_map(|domain| Lane::divide(context, domain)).collect();
        if context.request.per_thread && lanes[0].domain.scheduled {
            findings.note("a thread's hardware counts begin when it is found, up to 10 ms after its birth");
        }
        let (context, trials) = (context.clone(), plan.trials);
        TaskCounters { context, lanes, trials, followed: Vec::new(), refused: Vec::new(), period_ns, origin_ns: 0 }
    }

    /// Hardware counters are too few to count each thread twice.
    fn counts_whole(&self) -> bool {
        !self.context.request.per_thread || !self.lanes[0].domain.scheduled
    }

    #[inline(always)]
    fn is_app(&self) -> bool {
        matches!(self.context.request.scope.as_built(), Scope::App(_))
    }

    fn threads_of(&self, target: &Target) -> Vec<Thread> {
        let mut targets = self.context.targets();
        targets.rescan();
        targets.threads_of(target.pid)
    }

    fn attach(&self, target: &Target) -> io::Result<Followed> {
        let enable_on_exec = matches!(self.context.request.scope, Scope::Command(_));
        let (mut whole, mut doubtful_threads) = (None, 0);
        let mut threads = self.threads_of(target);
        for _ in 0..ATTACH_ATTEMPTS * usize::from(self.counts_whole()) {
            // Closed first, or a thread that inherited these would be counted twice.
            drop(whole.take());
            let tids: Vec<u32> = threads.iter().map(|thread| thread.tid).collect();
            let options = Options { inherit: true, enable_on_exec, ..Options::default() };
            whole = Some(Subject::open(&*self.context.kernel, &self.lanes, &tids, options)?);
            let attached = std::mem::replace(&mut threads, self.threads_of(target));
            doubtful_threads = threads.iter().filter(|thread| attached.binary_search(thread).is_err()).count();
            if doubtful_threads == 0 {
                break;
            }
        }
        let apart = || Threads::open(&self.context, &self.lanes, &threads, enable_on_exec);
        Ok(Followed {
            target: target.clone(),
            whole,
            threads: self.context.request.per_thread.then(apart).transpose()?,
            doubtful_threads,
            stat: KeptFile::open(&self.context.targets().process_file(target.pid, "stat")).ok(),
            stood_still: (0, None),
        })
    }

    fn begin(&self, followed: &mut Followed, now: Now, journal: &mut Journal) {
        let Target { pid, name, born_ns } = &followed.target;
        let whose =
            proto::Stream { pid: Some(*pid), task_name: name.clone(), period_ns: self.period_ns, ..Default::default() };
        if let Some(threads) = &mut followed.threads {
            threads.start(&self.context, &self.lanes, self.period_ns, now.ns, journal);
        }
        if let Some(whole) = &mut followed.whole {
            whole.start(&self.lanes, &whose, now.ns, journal);
        }
        let streams: Vec<StreamId> = followed.streams().collect();
        if now.ns > self.origin_ns {
            let gap = open_gap(
                Cause::NotAttached,
                (*born_ns).clamp(self.origin_ns, now.ns),
                streams.clone(),
                format!("the start of {name}"),
            );
            journal.gap(proto::Gap { end_ns: Some(now.ns), ..gap });
        }
        if followed.doubtful_threads > 0 {
            let detail =
                format!("{} threads were born during the attach, and may not be counted", followed.doubtful_threads);
            journal.gap(proto::Gap {
                lost: followed.doubtful_threads as u64,
                ..open_gap(Cause::NotAttached, now.ns, streams, detail)
            });
        }
    }

    /// Follows an app's processes as they start and end.
    fn follow_app(&mut self, now: Now, journal: &mut Journal) {
        let targets = self.context.targets().targets().to_vec();
        for mut ended in self.followed.extract_if(.., |followed| !targets.contains(&followed.target)) {
            ended.sample(&self.lanes, now, true, journal);
            ended.end(journal);
        }
        self.refused.retain(|pid| targets.iter().any(|target| target.pid == *pid));
        for target in targets {
            if self.refused.contains(&target.pid) || self.followed.iter().any(|followed| followed.target == target) {
                continue;
            }
            match self.attach(&target) {
                Ok(mut followed) => {
                    self.begin(&mut followed, Now { ns: self.context.kernel.boottime_ns(), ..now }, journal);
                    self.followed.push(followed);
                }
                Err(error) => {
                    let detail = cannot_count(&target, &error);
                    log::warn!("{detail}");
                    journal.gap(open_gap(Cause::NotAttached, now.ns, Vec::new(), detail));
                    self.refused.push(target.pid);
                }
            }
        }
    }
}

fn cannot_count(target: &Target, error: &io::Error) -> String {
    format!("cannot count {} (pid {}): {error}", target.name, target.pid)
}

impl Followed {
    fn streams(&self) -> impl Iterator<Item = StreamId> {
        self.whole.iter().chain(self.threads.iter().flat_map(Threads::subjects)).flat_map(Subject::streams)
    }

    /// The whole is read first, so that what is left over is never too much.
    fn sample(&mut self, lanes: &[Lane], now: Now, is_last: bool, journal: &mut Journal) {
        let mut whole =
            self.whole.as_mut().and_then(|whole| whole.read(lanes, now.ns, is_last, journal).then_some(whole));
        if let Some(threads) = &mut self.threads {
            threads.sample(lanes, now.ns, is_last, whole.as_deref_mut(), journal);
        }
        if let Some(whole) = whole {
            whole.write(now.ns, journal);
        }
    }

    /// Ends its streams with a gap if the process has used CPU time while its counters saw none.
    fn is_detached(&mut self, lanes: &[Lane], now: Now, journal: &mut Journal) -> bool {
        let Some(whole) = &mut self.whole else { return false };
        if whole.ran_ns != self.stood_still.0 {
            self.stood_still = (whole.ran_ns, None);
            return false;
        }
        let Some(stat) = self.stat.as_mut().and_then(|file| Stat::parse(file.read().ok()?)) else { return false };
        let has_run = stat.own[2] > *self.stood_still.1.get_or_insert(stat.own[2]) + 2;
        // It may have woken since the last sample.
        let is_detached = has_run && whole.read(lanes, now.ns, false, journal) && whole.ran_ns == self.stood_still.0;
        if is_detached {
            report_detached(self, now, journal);
            self.end(journal);
        }
        is_detached
    }

    fn end(&self, journal: &mut Journal) {
        self.streams().for_each(|stream| journal.end_stream(stream));
    }
}

impl Source for TaskCounters {
    fn describe(&self) -> Vec<String> {
        let domains = self.lanes.chunk_by(|a, b| std::sync::Arc::ptr_eq(&a.domain, &b.domain));
        let how = |lanes: &[Lane]| {
            if lanes.len() > 1 || lanes[0].domain.only_by_cpu {
                "for each thread on each CPU"
            } else {
                "for each thread"
            }
        };
        domains.flat_map(|lanes| super::describe(&lanes[0].domain, self.period_ns, how(lanes))).collect()
    }

    fn descriptors(&self) -> usize {
        let mut targets = self.context.targets();
        targets.rescan();
        let threads: usize = targets.targets().iter().map(|target| targets.threads_of(target.pid).len()).sum();
        let copies = usize::from(self.counts_whole()) + usize::from(self.context.request.per_thread);
        threads.max(1) * copies * self.lanes.iter().map(Lane::descriptors_a_thread).sum::<usize>()
    }

    fn open(&mut self) -> Result<()> {
        let targets = self.context.targets().targets().to_vec();
        for target in targets {
            match self.attach(&target) {
                Ok(followed) => self.followed.push(followed),
                // It is tried again once the recording runs, where a failure is a gap.
                Err(_) if self.is_app() => {}
                Err(error) if has_ended(&error) => {
                    return Err(Error::failed(format!("process {} has ended", target.pid)));
                }
                Err(error) => return Err(Error::failed(cannot_count(&target, &error))),
            }
        }
        if !self.is_app() {
            self.trials.clear();
        }
        Ok(())
    }

    fn start(&mut self, now: Now, journal: &mut Journal) {
        self.origin_ns = now.ns;
        let mut followed = std::mem::take(&mut self.followed);
        followed.iter_mut().for_each(|followed| self.begin(followed, now, journal));
        self.followed = followed;
    }

    fn period_ns(&self) -> Option<u64> {
        (!self.followed.is_empty()).then_some(self.period_ns)
    }

    fn sample(&mut self, now: Now, journal: &mut Journal) {
        self.followed.iter_mut().for_each(|followed| followed.sample(&self.lanes, now, false, journal));
    }

    fn sampled_streams(&self, streams: &mut Vec<StreamId>) {
        streams.extend(self.followed.iter().flat_map(Followed::streams));
    }

    fn chore_period_ns(&self, now_ns: u64) -> Option<u64> {
        let discovery_ns = match (self.context.request.per_thread, self.is_app()) {
            (true, _) => Some(DISCOVERY_NS),
            (_, true) => Some(if self.followed.is_empty() { DISCOVERY_NS } else { APP_DISCOVERY_NS }),
            _ => None,
        };
        super::turn_ns(self.lanes.iter().map(|lane| &*lane.domain), self.period_ns, now_ns - self.origin_ns)
            .into_iter()
            .chain(discovery_ns)
            .min()
    }

    fn chore(&mut self, now: Now, journal: &mut Journal) {
        for Followed { whole, threads, .. } in &mut self.followed {
            whole.iter_mut().chain(threads.iter_mut().flat_map(Threads::subjects_mut)).for_each(Subject::next_turn);
        }
        if self.is_app() || self.context.request.per_thread {
            self.context.targets().refresh(now.ns);
        }
        if self.is_app() {
            self.follow_app(now, journal);
        }
        for Followed { target, threads, .. } in &mut self.followed {
            if let Some(threads) = threads {
                threads.follow(&self.context, &self.lanes, target.pid, now.ns, journal);
            }
        }
    }

    fn drain(&mut self, now: Now, journal: &mut Journal) {
        for detached in self.followed.extract_if(.., |followed| followed.is_detached(&self.lanes, now, journal)) {
            self.refused.push(detached.target.pid);
        }
    }

    fn drain_due_ns(&self, drained_ns: u64) -> Option<u64> {
        (self.is_app() || self.context.request.per_thread).then_some(drained_ns + FLUSH_NS)
    }

    fn finish(&mut self, now: Now, usage: Option<&Usage>, journal: &mut Journal) {
        for followed in &mut self.followed {
            followed.sample(&self.lanes, now, true, journal);
            if let (Some(whole), Some(usage)) = (&followed.whole, usage)
                && usage.cpu_ns as u64 > 2 * whole.ran_ns + 5 * clock::procfs_tick_ns()
            {
                report_detached(followed, now, journal);
            }
        }
    }
}

fn report_detached(followed: &Followed, now: Now, journal: &mut Journal) {
    log::warn!("{DETACHED}");
    journal.gap(open_gap(Cause::NotAttached, now.ns, followed.streams().collect(), DETACHED));
}
