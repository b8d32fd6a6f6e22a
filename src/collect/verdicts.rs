//! Which events can be had, found without planning a recording.

use std::sync::Arc;

use super::families::Family;
use crate::catalog::Event;
use crate::error::Result;
use crate::kernel::Linux;
use crate::plan::{self, Context, Findings, Wanted};
use crate::request::Request;
use crate::trace::proto::{self, Refusal};

pub struct Verdict {
    pub event: Event,
    /// `None` if it cannot be had.
    pub source: Option<proto::Source>,
    /// With a source, it holds for some CPUs only.
    pub refusal: Option<Refusal>,
    pub is_user_only: bool,
}

/// One for each event of the request, in order.
pub fn judge(request: Request) -> Result<Vec<Verdict>> {
    super::prepare::check(&Linux, &request)?;
    let context = Context::new(Arc::new(Linux), request, true);
    let (wanted, mut findings) = (Wanted::list(&context.request, &[]), Findings::default());
    for family in Family::ALL {
        match family {
            Family::Hardware => plan::judge_hardware(&context, &family.among(&wanted), &mut findings),
            _ => drop(family.plan(&context, &wanted, &Arc::default(), &mut findings)),
        }
    }
    let verdict = |Wanted { position, event, .. }| Verdict {
        event,
        source: findings.granted.get(&position).copied(),
        refusal: findings.refusals.iter().find(|refusal| refusal.events.contains(&position)).cloned(),
        is_user_only: findings.user_only.contains(&position),
    };
    Ok(wanted.into_iter().map(verdict).collect())
}
