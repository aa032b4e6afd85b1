//! Keeps a limiter for each volume that has rate limits, and gives each queue its host's shares of them.

use std::collections::{HashMap, HashSet};

use rocewell_block::limiter::{Limiter, Rates};
use rocewell_block::{Attachment, LimitedAttachment, QueueCommand};
use rocewell_core::ConnectionIndex;
use rocewell_volume::VolumeId;

use super::{MainThread, Stage};
use crate::cores::GroupCommand;

#[derive(Default)]
pub(super) struct RateLimits {
    limiters: HashMap<VolumeId, Limiter>,
    /// What each queue was last given.
    attached: HashMap<ConnectionIndex, Attachment>,
}

impl RateLimits {
    pub fn forget(&mut self, index: ConnectionIndex) {
        self.attached.remove(&index);
    }
}

impl MainThread {
    /// Every command for a placed connection passes here, so that no attachment reaches a core without its limits.
    pub(super) fn with_rate_limits(&mut self, index: ConnectionIndex, command: GroupCommand) -> GroupCommand {
        let GroupCommand::Queue(QueueCommand::Attach(attachment)) = command else { return command };
        let host = self.registry[index].view.host.as_deref().or_else(|| self.admin.host_of(index));
        let RateLimits { limiters, attached } = &mut self.rate_limits;
        let share_of = |volume| Some(limiters.get_mut(&volume)?.share(host.unwrap_or_default()));
        let limited = LimitedAttachment::new(&attachment, share_of);
        attached.insert(index, attachment.clone());
        GroupCommand::Queue(
            limited.map_or(QueueCommand::Attach(attachment), |it| QueueCommand::AttachLimited(it.into())),
        )
    }

    /// Call it before hosts are shown a volume. A stop lifts the limits, so that it need not wait for them.
    pub(super) fn follow_rate_limits(&mut self) {
        let specs = self.desired.volumes.values().filter(|_| self.stage == Stage::Serving);
        let wanted: HashMap<VolumeId, Rates> = specs
            .map(|spec| (spec, Rates { operations: spec.max_iops, bytes: spec.max_bandwidth }))
            .filter(|(_, rates)| *rates != Rates::default())
            .filter_map(|(spec, rates)| Some((self.volumes.open_id(&spec.name)?, rates)))
            .collect();
        let limiters = &mut self.rate_limits.limiters;
        let mut changed = HashSet::new();
        for (id, limiter) in limiters.extract_if(|id, _| !wanted.contains_key(id)) {
            // A volume that has gone is about to leave every attachment, which fails what waits for it.
            if self.volumes.open_volumes().any(|(open, _)| open == id) {
                limiter.set_rates(Rates::default());
                changed.insert(id);
            }
        }
        for (id, rates) in wanted {
            let new = || {
                changed.insert(id);
                Limiter::default()
            };
            limiters.entry(id).or_insert_with(new).set_rates(rates);
        }
        let attached = self.rate_limits.attached.iter().take_while(|_| !changed.is_empty());
        let stale =
            attached.filter(|(_, it)| it.namespaces.iter().flatten().any(|it| changed.contains(&it.volume)));
        for (index, attachment) in
            Vec::from_iter(stale.map(|(index, attachment)| (*index, attachment.clone())))
        {
            self.command(index, GroupCommand::Queue(QueueCommand::Attach(attachment)));
        }
    }
}
