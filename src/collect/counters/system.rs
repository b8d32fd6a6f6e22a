//! System-wide counters: a station on each CPU, opened again whenever the CPU returns.

use std::sync::Arc;

use super::site::Site;
use super::station::{Lost, Station};
use super::timer::Pace;
use crate::collect::source::{Now, Source, Usage};
use crate::error::{Error, Result};
use crate::kernel::{Counter, Kernel};
use crate::machine::cpus::Online;
use crate::plan::{Context, CounterPlan, Domain};
use crate::trace::journal::{Journal, StreamId};

struct Post {
    domain: usize,
    cpu: u32,
    /// `None` while the CPU is offline.
    station: Option<Station>,
}

pub struct SystemCounters {
    kernel: Arc<dyn Kernel>,
    domains: Vec<Domain>,
    trials: Vec<Box<dyn Counter>>,
    posts: Vec<Post>,
    online: Online,
    period_ns: u64,
    pace: Option<Pace>,
    origin_ns: u64,
    /// The most that a station now lost had missed.
    late_ticks: u64,
}

impl SystemCounters {
    pub fn new(context: &Context, CounterPlan { domains, trials }: CounterPlan, period_ns: u64) -> SystemCounters {
        let mut posts = Vec::new();
        for (index, domain) in domains.iter().enumerate() {
            posts.extend(domain.cpus.iter().map(|&cpu| Post { domain: index, cpu, station: None }));
        }
        let (online, pace) = (Online::watch(&context.machine.root), Pace::choose(context, period_ns));
        SystemCounters {
            kernel: context.kernel.clone(),
            domains,
            trials,
            posts,
            online,
            period_ns,
            pace,
            origin_ns: 0,
            late_ticks: 0,
        }
    }

    /// A timer runs only while its group does, so rotating groups are polled.
    fn pace_of(&self, domain: &Domain) -> Option<Pace> {
        self.pace.filter(|_| domain.groups.len() == 1)
    }

    fn open_station(&self, post: &Post) -> std::io::Result<Station> {
        let domain = &self.domains[post.domain];
        Station::open(&*self.kernel, domain, post.cpu, self.pace_of(domain))
    }

    fn stations(&self) -> impl Iterator<Item = &Station> {
        self.posts.iter().filter_map(|post| post.station.as_ref())
    }

    /// Does `work` at each station, then opens those of CPUs that have returned.
    fn visit(
        &mut self,
        now: Now,
        journal: &mut Journal,
        work: impl Fn(&mut Station, &dyn Kernel, &mut Journal) -> std::result::Result<(), Lost>,
    ) {
        for post in &mut self.posts {
            if let Some(lost) = post.station.take_if(|station| work(station, &*self.kernel, journal).is_err()) {
                self.late_ticks = self.late_ticks.max(lost.late_ticks);
            }
        }
        if self.stations().count() == self.posts.len() {
            return;
        }
        self.online.refresh();
        for index in 0..self.posts.len() {
            let post = &self.posts[index];
            if post.station.is_none()
                && self.online.contains(post.cpu)
                && let Ok(mut station) = self.open_station(post)
            {
                station.start(&self.domains[post.domain], self.period_ns, now, journal);
                self.posts[index].station = Some(station);
            }
        }
    }
}

impl Source for SystemCounters {
    fn describe(&self) -> Vec<String> {
        let how = |domain| if self.pace_of(domain).is_some() { "sampled by the kernel" } else { "polled" };
        self.domains.iter().flat_map(|domain| super::describe(domain, self.period_ns, how(domain))).collect()
    }

    fn descriptors(&self) -> usize {
        let of_station = |domain| {
            Site::descriptors(domain, Site::needs_residency(domain, false))
                + usize::from(self.pace_of(domain).is_some())
        };
        self.posts.iter().map(|post| of_station(&self.domains[post.domain])).sum()
    }

    fn open(&mut self) -> Result<()> {
        for index in 0..self.posts.len() {
            let cpu = self.posts[index].cpu;
            match self.online.contains(cpu).then(|| self.open_station(&self.posts[index])) {
                Some(Ok(station)) => self.posts[index].station = Some(station),
                // Offline since we looked, or a CPU of a --root that this kernel lacks.
                Some(Err(error)) if !matches!(error.raw_os_error(), Some(libc::ENODEV | libc::EINVAL)) => {
                    return Err(Error::failed(format!("cannot open the counters of CPU {cpu}: {error}")));
                }
                _ => {}
            }
        }
        self.trials.clear();
        Ok(())
    }

    fn start(&mut self, now: Now, journal: &mut Journal) {
        self.origin_ns = now.ns;
        for post in &mut self.posts {
            if let Some(station) = &mut post.station {
                let now = Now { ns: self.kernel.monotonic_ns() + now.asleep_ns, ..now };
                station.start(&self.domains[post.domain], self.period_ns, now, journal);
            }
        }
    }

    fn period_ns(&self) -> Option<u64> {
        self.stations().any(Station::is_polled).then_some(self.period_ns)
    }

    fn sample(&mut self, now: Now, journal: &mut Journal) {
        self.visit(
            now,
            journal,
            |station, _, journal| if station.is_polled() { station.poll(now, journal) } else { Ok(()) },
        );
    }

    fn sampled_streams(&self, streams: &mut Vec<StreamId>) {
        streams.extend(self.stations().filter(|station| station.is_polled()).flat_map(Station::streams));
    }

    fn late_ticks(&self) -> u64 {
        self.stations().map(|station| station.late_ticks).fold(self.late_ticks, u64::max)
    }

    fn chore_period_ns(&self, now_ns: u64) -> Option<u64> {
        super::turn_ns(self.domains.iter(), self.period_ns, now_ns.saturating_sub(self.origin_ns))
    }

    fn chore(&mut self, _: Now, _: &mut Journal) {
        self.posts.iter_mut().filter_map(|post| post.station.as_mut()).for_each(Station::next_turn);
    }

    fn drain(&mut self, now: Now, journal: &mut Journal) {
        self.visit(now, journal, |station, kernel, journal| station.drain(kernel, now, journal));
    }

    /// On a tick, so that a timer that is replaced keeps its phase.
    fn drain_due_ns(&self, drained_ns: u64) -> Option<u64> {
        let all_polled = self.posts.iter().all(|post| post.station.as_ref().is_some_and(Station::is_polled));
        let ticks = drained_ns.saturating_sub(self.origin_ns) / self.period_ns
            + self.pace.map_or(1, |pace| pace.samples_a_drain);
        (!all_polled).then_some(self.origin_ns + ticks * self.period_ns)
    }

    fn cpus_changed(&mut self, now: Now, journal: &mut Journal) {
        self.visit(now, journal, |station, _, journal| station.probe(now, journal));
    }

    fn resumed(&mut self, now: Now, journal: &mut Journal) {
        self.visit(now, journal, |station, _, journal| station.resume(now, journal));
    }

    fn finish(&mut self, now: Now, _: Option<&Usage>, journal: &mut Journal) {
        self.posts.iter_mut().filter_map(|post| post.station.as_mut()).for_each(|station| station.finish(now, journal));
    }
}
