//! Threads that are counted together: a process with its children, or one thread.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::outlet::Outlet;
use super::site::{Site, Totals};
use crate::collect::source::{Outage, open_gap};
use crate::kernel::{Kernel, Options, Place};
use crate::plan::{Context, Domain};
use crate::trace::journal::{Journal, StreamId};
use crate::trace::proto::{self, gap::Cause};

/// The part of a domain that has streams of its own: all of it, or one CPU.
pub struct Lane {
    pub domain: Arc<Domain>,
    cpu: Option<u32>,
    /// Where each thread's groups are opened.
    places: Vec<Option<u32>>,
    with_residency: bool,
}

impl Lane {
    pub fn divide(context: &Context, domain: Domain) -> Vec<Lane> {
        let domain = Arc::new(domain);
        let lane = |cpu, places: Vec<Option<u32>>| {
            let confined = places != [None] || domain.cpus != context.machine.cpu_numbers();
            Lane { with_residency: Site::needs_residency(&domain, confined), domain: domain.clone(), cpu, places }
        };
        let each_cpu = domain.cpus.iter().copied().map(Some);
        if context.request.per_cpu || (domain.scheduled && domain.pmu.is_empty()) {
            each_cpu.map(|cpu| lane(cpu, vec![cpu])).collect()
        } else {
            vec![lane(None, if domain.only_by_cpu { each_cpu.collect() } else { vec![None] })]
        }
    }

    pub fn descriptors_a_thread(&self) -> usize {
        self.places.len() * Site::descriptors(&self.domain, self.with_residency)
    }
}

/// A subject's sites in one lane.
struct Meter {
    sites: Vec<Site>,
    /// One a group.
    sums: Vec<Totals>,
    /// The sum over its sites.
    enabled_ns: u64,
    outlets: Vec<Outlet>,
}

impl Meter {
    /// Adds each site up while it is in the cache. One that fails adds what it last gave.
    fn read(&mut self, is_last: bool) -> io::Result<()> {
        self.sums.iter_mut().for_each(Totals::clear);
        self.enabled_ns = 0;
        let mut outcome = Ok(());
        for site in &mut self.sites {
            if let Err(error) = site.read() {
                outcome = outcome.and_then(|()| retry(site, error, is_last));
            }
            self.enabled_ns += site.enabled_ns;
            let mut group = 0;
            while group < self.sums.len() {
                self.sums[group].add(&site.totals[group], 1);
                group += 1;
            }
        }
        outcome
    }
}

/// The kernel refuses a read while a thread of the group is half gone. A last read, which nothing follows to make up
/// for it, waits that out.
fn retry(site: &mut Site, mut error: io::Error, is_last: bool) -> io::Result<()> {
    let (retries, pause) = if is_last { (1000, Duration::from_micros(100)) } else { (3, Duration::ZERO) };
    for _ in 0..retries {
        if error.raw_os_error() != Some(libc::ECHILD) {
            break;
        }
        std::thread::sleep(pause);
        let Err(again) = site.read() else { return Ok(()) };
        error = again;
    }
    Err(error)
}

/// The kernel refuses a group's next member once its leader is no longer the thread's. That happens if the thread has
/// just forked and swapped counters with its child (EINVAL), or has just ended (ENODEV, and ESRCH on the next try).
fn despite_races<T>(open: impl Fn() -> io::Result<T>) -> io::Result<T> {
    const RETRIES: usize = 100;
    for _ in 0..RETRIES {
        match open() {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENODEV)) => {}
            outcome => return outcome,
        }
    }
    open()
}

pub struct Subject {
    meters: Vec<Meter>,
    /// The time that its threads had run at the latest read.
    pub ran_ns: u64,
    pub starts_itself: bool,
    outage: Outage,
}

impl Subject {
    /// Passes over threads that have ended, and fails with ESRCH if all have.
    pub fn open(kernel: &dyn Kernel, lanes: &[Lane], tids: &[u32], options: Options) -> io::Result<Subject> {
        let meter = |lane: &Lane| Meter {
            sites: Vec::new(),
            sums: lane.domain.groups.iter().map(|members| Totals::zero(members.len())).collect(),
            enabled_ns: 0,
            outlets: Vec::new(),
        };
        let mut meters: Vec<Meter> = lanes.iter().map(meter).collect();
        for &tid in tids {
            let sites_in = |lane: &Lane| -> io::Result<Vec<Site>> {
                let open = |&cpu| {
                    Site::open(kernel, &lane.domain, Place { task: Some(tid), cpu }, options, lane.with_residency)
                };
                lane.places.iter().map(open).collect()
            };
            match despite_races(|| lanes.iter().map(sites_in).collect::<io::Result<Vec<_>>>()) {
                Ok(sites) => meters.iter_mut().zip(sites).for_each(|(meter, sites)| meter.sites.extend(sites)),
                Err(error) if has_ended(&error) => {}
                Err(error) => return Err(error),
            }
        }
        if meters[0].sites.is_empty() {
            return Err(io::Error::from_raw_os_error(libc::ESRCH));
        }
        Ok(Subject { meters, ran_ns: 0, starts_itself: options.enable_on_exec, outage: Outage::default() })
    }

    pub fn start(&mut self, lanes: &[Lane], whose: &proto::Stream, now_ns: u64, journal: &mut Journal) {
        for (meter, lane) in self.meters.iter_mut().zip(lanes) {
            if !self.starts_itself {
                meter.sites.iter().for_each(|site| drop(site.enable()));
            }
            meter.outlets = Outlet::define_all(&lane.domain, lane.cpu, whose, now_ns, journal);
        }
    }

    pub fn streams(&self) -> impl Iterator<Item = StreamId> {
        self.meters.iter().flat_map(|meter| &meter.outlets).map(|outlet| outlet.stream)
    }

    pub fn next_turn(&mut self) {
        self.meters.iter_mut().flat_map(|meter| &mut meter.sites).for_each(Site::next_turn);
    }

    /// Reads and adds up, or marks a gap.
    pub fn read(&mut self, lanes: &[Lane], now_ns: u64, is_last: bool, journal: &mut Journal) -> bool {
        if let Err(error) = self.meters.iter_mut().try_for_each(|meter| meter.read(is_last)) {
            let streams = self.streams().collect();
            if is_last {
                self.outage.end();
            }
            let is_ending = error.raw_os_error() == Some(libc::ECHILD);
            let detail =
                if is_ending { "the kernel gives no counts while a thread ends".to_owned() } else { error.to_string() };
            self.outage.begin(journal, || proto::Gap {
                totals_kept: !is_last,
                ..open_gap(Cause::ReadFailed, now_ns, streams, detail)
            });
            return false;
        }
        self.outage.end();
        self.ran_ns = self.meters[0].enabled_ns / lanes[0].places.len() as u64;
        true
    }

    /// The sums of the latest read, lane by lane and group by group.
    pub fn sums(&self) -> impl Iterator<Item = &Totals> {
        self.meters.iter().flat_map(|meter| &meter.sums)
    }

    /// Leaves out of the latest read what other streams give.
    pub fn subtract<'a>(&mut self, sums: impl Iterator<Item = &'a Totals>) {
        self.meters.iter_mut().flat_map(|meter| &mut meter.sums).zip(sums).for_each(|(own, other)| own.add(other, -1));
    }

    pub fn write(&mut self, now_ns: u64, journal: &mut Journal) {
        for Meter { sums, outlets, .. } in &mut self.meters {
            outlets.iter_mut().zip(sums).for_each(|(outlet, sum)| outlet.write(now_ns, sum, journal));
        }
    }

    pub fn rename(&self, name: &str, journal: &mut Journal) {
        self.streams().for_each(|stream| journal.rename(stream, name));
    }

    pub fn end(self, journal: &mut Journal) {
        self.streams().for_each(|stream| journal.end_stream(stream));
    }
}

pub fn has_ended(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ESRCH)
}
