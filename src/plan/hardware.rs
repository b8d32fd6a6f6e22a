//! Hardware events: finds by trial what runs together on each PMU, and packs the groups.

use std::collections::BTreeSet;
use std::io;

use super::offers::{self, Offer};
use super::pack::pack;
use super::{Context, CounterPlan, Domain, Findings, Wanted};
use crate::catalog::{Event, PerfEvent, metrics};
use crate::kernel::group::{Group, Member, Residency};
use crate::kernel::{Options, Place};
use crate::request::Scope;

/// Someone may hold counters on one CPU alone, so each is tried, up to this many.
const CPUS_TRIED: usize = 16;
/// The size of a group that cannot be tried. The kernel runs small groups side by side, so little is lost.
const UNTRIED_GROUP: usize = 2;

pub fn plan_hardware(context: &Context, wanted: &[Wanted], findings: &mut Findings) -> CounterPlan {
    let domain = |offer: Offer| {
        let for_any_cpu = (!context.is_system_wide()).then(|| offer.members_for_any_cpu(context)).flatten();
        let for_any_cpu = for_any_cpu.filter(|members| residency_is_reliable(context, &offer, &members[0]));
        let only_by_cpu = for_any_cpu.is_none();
        let members = for_any_cpu.unwrap_or_else(|| offer.members.clone());
        let events: Vec<&Event> = members
            .iter()
            .filter_map(|member| Some(&wanted.iter().find(|one| one.position == member.event)?.event))
            .collect();
        let chosen = |group: &[usize]| -> Vec<Member> { group.iter().map(|&index| members[index].clone()).collect() };
        let packed = pack(members.len(), &bundles(context, &events), |group| fits(context, &offer, &chosen(group)));

        let mut groups: Vec<Vec<Member>> = packed.iter().map(|group| chosen(group)).collect();
        let mut given = BTreeSet::new();
        groups.iter_mut().flatten().for_each(|member| member.operand_copy |= !given.insert(member.event));
        Domain {
            pmu: offer.pmu.map(|pmu| pmu.name).unwrap_or_default(),
            cpus: offer.cpus,
            scheduled: true,
            only_by_cpu,
            takes_turns: offer.of_cores
                && context.request.counters.is_some_and(|limit| groups.iter().flatten().count() > limit),
            groups,
        }
    };
    CounterPlan {
        domains: offers::gather(context, wanted, findings).into_iter().map(domain).collect(),
        trials: Vec::new(),
    }
}

/// Grants or refuses each event, without the trials that packing takes.
pub fn judge_hardware(context: &Context, wanted: &[Wanted], findings: &mut Findings) {
    offers::gather(context, wanted, findings);
}

/// How many copies of an event run together, on each PMU that has it. Gives each PMU's name and CPUs too.
pub fn free_counters(context: &Context, event: &Wanted) -> Vec<(String, Vec<u32>, usize)> {
    const MOST: usize = 32;
    let offers = offers::gather(context, std::slice::from_ref(event), &mut Findings::default());
    let measure = |offer: Offer| {
        let free =
            (1..=MOST).take_while(|&copies| fits(context, &offer, &vec![offer.members[0].clone(); copies])).count();
        (offer.pmu.map(|pmu| pmu.name).unwrap_or_default(), offer.cpus, free)
    };
    offers.into_iter().map(measure).collect()
}

/// Divides the events that can be had into sets that each run without rotation on every PMU. Gives their positions.
pub fn plan_passes(context: &Context, wanted: &[Wanted]) -> Vec<Vec<u32>> {
    let mut findings = Findings::default();
    let offers = offers::gather(context, wanted, &mut findings);
    let granted: Vec<&Wanted> = wanted.iter().filter(|one| findings.granted.contains_key(&one.position)).collect();
    let positions = |pass: &[usize]| -> Vec<u32> { pass.iter().map(|&index| granted[index].position).collect() };
    let fits_everywhere = |pass: &[usize]| {
        let pass = positions(pass);
        offers.iter().all(|offer| {
            let members: Vec<Member> =
                offer.members.iter().filter(|member| pass.contains(&member.event)).cloned().collect();
            members.is_empty() || fits(context, offer, &members)
        })
    };
    let events: Vec<&Event> = granted.iter().map(|one| &one.event).collect();
    pack(granted.len(), &bundles(context, &events), fits_everywhere).iter().map(|pass| positions(pass)).collect()
}

/// For each metric that `events` can give, where its hardware operands are among them.
fn bundles(context: &Context, events: &[&Event]) -> Vec<Vec<usize>> {
    let modifiers: BTreeSet<_> = events.iter().map(|event| event.modifiers).collect();
    let mut bundles = Vec::new();
    for metric in context.request.selection.metrics.iter().chain(metrics::builtin()) {
        for &added in &modifiers {
            let of_cores = |operand: &&Event| match operand.perf() {
                Some(PerfEvent::Pmu { pmu, .. }) => pmu != "msr",
                Some(PerfEvent::Hardware(_) | PerfEvent::Cache(_) | PerfEvent::Raw(_)) => true,
                _ => false,
            };
            let position = |operand: &Event| {
                let operand = operand.with_modifiers(operand.modifiers.union(added));
                events.iter().position(|event| event.same_as(&operand))
            };
            let bundle: Option<BTreeSet<usize>> = metric.operands().iter().filter(of_cores).map(position).collect();
            bundles.extend(bundle.filter(|bundle| bundle.len() > 1).map(Vec::from_iter));
        }
    }
    bundles
}

/// A group that opens may still never run, so this runs it.
fn fits(context: &Context, offer: &Offer, members: &[Member]) -> bool {
    if offer.of_cores && context.request.counters.is_some_and(|limit| members.len() > limit) {
        return false;
    }
    let runs = |place: Place| {
        let trial = || -> io::Result<bool> {
            let mut group = Group::open(&*context.kernel, members, place, Options::default())?;
            group.set_enabled(true)?;
            Ok(group.read()?.running_ns > 0)
        };
        trial().unwrap_or(false)
    };
    let runs_on = |&cpu: &u32| {
        if context.request.scope == Scope::System {
            return Some(runs(Place { task: None, cpu: Some(cpu) }));
        }
        let mut ran = false;
        context.kernel.on_cpu(cpu, &mut || ran = runs(Place { task: Some(0), cpu: Some(cpu) })).ok()?;
        Some(ran)
    };
    let mut trials = offer
        .cpus
        .iter()
        .filter(|cpu| context.machine.online.contains(cpu))
        .filter_map(runs_on)
        .take(CPUS_TRIED)
        .peekable();
    if trials.peek().is_some() { trials.all(|ran| ran) } else { members.len() <= UNTRIED_GROUP }
}

/// Whether a residency counter for the whole PMU stands still on other CPUs. Before Linux 4.8 it does not.
fn residency_is_reliable(context: &Context, offer: &Offer, member: &Member) -> bool {
    let mut outside = context.machine.online.iter().filter(|cpu| !offer.cpus.contains(cpu));
    let mut stands_still = offer.cpus == context.machine.cpu_numbers();
    let mut trial = || {
        let running_ns = || -> io::Result<u64> {
            let residency =
                Residency::open(&*context.kernel, member, Place { task: Some(0), cpu: None }, Options::default())?;
            residency.enable()?;
            Ok(residency.read()?.resident_ns)
        };
        stands_still = running_ns().is_ok_and(|running_ns| running_ns == 0);
    };
    outside.find(|&&cpu| context.kernel.on_cpu(cpu, &mut trial).is_ok());
    stands_still
}
