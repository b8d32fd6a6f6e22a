//! The last stretch of a recording that is still being made.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::ops::Range;

use super::Query;
use super::facts::Facts;
use super::groups::By;
use super::intervals::{Interval, Length, Sink, Slice, Slicer};
use super::timeline::Moment;
use crate::trace::proto;

/// About as many as a terminal has dots across a chart.
const INTERVALS: u64 = 150;

pub struct History {
    width_ns: u64,
    moments: VecDeque<Moment>,
    gaps: VecDeque<Range<u64>>,
}

pub fn visitor(query: &Query, width_ns: u64) -> Slicer<History> {
    let history = History { width_ns, moments: VecDeque::new(), gaps: VecDeque::new() };
    Slicer::new(query, Length::PeriodsOver((width_ns / INTERVALS).max(1)), history)
}

fn moment(interval: Interval) -> Moment {
    Moment { interval, rates: HashMap::new() }
}

impl Sink for History {
    const PATIENCE_NS: u64 = 2_500_000_000;

    fn begin(&mut self, continues: bool) {
        if !continues {
            self.moments.clear();
            self.gaps.clear();
        }
    }

    fn slice(&mut self, slice: &Slice) -> io::Result<()> {
        let interval = slice.interval(Some(By::Cluster));
        let oldest_ns = interval.span.end.saturating_sub(self.width_ns);
        self.moments.retain(|moment| moment.interval.span.end > oldest_ns);
        self.gaps.retain(|gap| gap.end >= oldest_ns);
        self.moments.push_back(moment(interval));
        Ok(())
    }

    fn gap(&mut self, _: &proto::Gap, span: Range<u64>) {
        match self.gaps.back_mut() {
            Some(last) if span.start.abs_diff(last.start) < self.width_ns / INTERVALS => {
                last.end = last.end.max(span.end)
            }
            _ => self.gaps.push_back(span),
        }
    }
}

pub struct Recent<'a> {
    pub facts: &'a Facts,
    /// It ends with the latest sample.
    pub span: Range<u64>,
    pub width_ns: u64,
    pub interval_ns: u64,
    pub gaps: &'a VecDeque<Range<u64>>,
    settled: &'a VecDeque<Moment>,
    /// Those that may still get values, so that the newest sample is shown at once.
    open: Vec<Moment>,
}

impl<'a> Recent<'a> {
    pub fn of(slicer: &'a Slicer<History>) -> Recent<'a> {
        let History { width_ns, moments, gaps } = &slicer.sink;
        Recent {
            facts: &slicer.facts,
            span: slicer.now_ns().saturating_sub(*width_ns)..slicer.now_ns(),
            width_ns: *width_ns,
            interval_ns: slicer.length_ns(),
            gaps,
            settled: moments,
            open: slicer.preview(Some(By::Cluster)).into_iter().map(moment).collect(),
        }
    }

    pub fn moments(&self) -> Vec<&Moment> {
        self.settled.iter().chain(&self.open).filter(|moment| moment.interval.span.end > self.span.start).collect()
    }
}
