//! Tells a cutover when the copy has caught up with a position, and how it stands then.

use super::Follower;
use crate::error::Result;
use crate::state::requests::{Answer, Ask, CaughtUp, Depth};
use crate::state::status;

impl Follower {
    pub(super) fn answer_catch_up(&mut self) -> Result<()> {
        let reached = self.inbox.requests().iter().find_map(|request| match request.ask {
            Ask::CatchUp { through, depth } if through <= self.cursor => {
                Some((request.clone(), depth))
            }
            _ => None,
        });
        let Some((request, depth)) = reached else { return Ok(()) };
        if depth != Depth::Rows && self.looked_for.as_ref() != Some(&request.path) {
            if depth == Depth::Schema {
                self.schema.compare_again();
            }
            self.look_again();
            self.take_turn(&[])?;
            self.start_loads()?;
            self.looked_for = Some(request.path.clone());
        }
        let mut behind = self.loads.names();
        behind.extend(self.target()?.record.positions.keys().cloned());
        behind.extend(self.schema.due().iter().chain(self.schema.blocked()).cloned());
        if depth == Depth::Schema && !(behind.is_empty() && self.schema.is_concluded()) {
            let obstacle = self.schema.mirror().and_then(|mirror| mirror.obstacle());
            let trouble = obstacle.map(|it| status::summary(&it.error));
            self.inbox.report(&request, None, trouble);
            return Ok(());
        }
        self.inbox
            .answer(&request, Answer::CaughtUp(CaughtUp { last_change: self.last_change, behind }));
        Ok(())
    }
}
