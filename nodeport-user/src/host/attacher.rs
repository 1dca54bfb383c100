//! Puts the programs on the hooks that a plan wants, and remembers which hooks refused.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::fd::AsFd,
    time::Duration,
};

use anyhow::Result;
use tokio::time::Instant;

use super::{
    hooks::{self, Hooks},
    options::Mode,
    plan::{Hook, Plan, Point},
    snapshot::{Device, Kind, Snapshot},
};
use crate::dataplane::{pins::Pins, programs::Programs, sys};

/// Before Linux 6.6 our clsact qdisc would make the bandwidth plugin fail, so a new pod's device is
/// left to its network plugins for this long.
const POD_SET_UP: Duration = Duration::from_secs(3);

pub(super) struct Attacher {
    pub(super) hooks: Hooks,
    pins: Pins,
    programs: Programs,
    mode: Mode,
    pinned_programs: BTreeSet<&'static str>,
    failures: BTreeMap<Hook, String>,
    /// When each new pod's device may be hooked.
    set_up_until: BTreeMap<u32, Instant>,
}

impl Attacher {
    pub(super) fn new(pins: Pins, hooks: Hooks, programs: Programs, mode: Mode) -> Self {
        Self {
            hooks,
            pins,
            programs,
            mode,
            pinned_programs: BTreeSet::new(),
            failures: BTreeMap::new(),
            set_up_until: BTreeMap::new(),
        }
    }

    pub(super) fn spare_new_pods(&mut self, snapshot: &Snapshot, old: &Plan, plan: &mut Plan) {
        if hooks::has_tcx() {
            return;
        }
        let now = Instant::now();
        let new = snapshot.devices.iter().filter(|device| {
            device.kind == Kind::Pipe && !old.interfaces.contains_key(&device.index)
        });
        self.set_up_until
            .extend(new.map(|device| (device.index, now + POD_SET_UP)));
        self.set_up_until.retain(|_, until| *until > now);
        plan.hooks
            .retain(|hook| !self.set_up_until.contains_key(&hook.device));
    }

    /// When the next of the spared devices is due.
    pub(super) fn next_pod(&self) -> Option<Instant> {
        self.set_up_until.values().min().copied()
    }

    /// An audit looks at the old hooks too. Tells whether XDP was attached or the failures changed.
    pub(super) async fn apply(
        &mut self,
        snapshot: &Snapshot,
        wanted: &BTreeSet<Hook>,
        old: Option<&BTreeSet<Hook>>,
        is_audit: bool,
    ) -> Result<bool> {
        let had_failures = self.failures.clone();
        self.failures.retain(|hook, _| wanted.contains(hook));
        let is_new = |hook: &Hook| old.is_none_or(|old| !old.contains(hook));
        let mut has_attached_xdp = false;
        for &hook in wanted.iter().filter(|hook| is_audit || is_new(hook)) {
            // Drivers may reset the link for each attempt at XDP, so a refusal is final.
            let is_refused = hook.point == Point::Xdp && had_failures.contains_key(&hook);
            if let Some(device) = snapshot.device(hook.device).filter(|_| !is_refused) {
                has_attached_xdp |= self.attach(hook, device).await? && hook.point == Point::Xdp;
            }
        }
        if old.is_none_or(|old| !old.is_subset(wanted)) {
            self.hooks
                .detach_all_but(&snapshot.devices, |hook| wanted.contains(hook))
                .await?;
        }
        Ok(has_attached_xdp || self.failures != had_failures)
    }

    /// Hooks that should be attached and are not, as device, hook and cause.
    pub(super) fn missing(&self, snapshot: &Snapshot) -> Vec<(String, Point, String)> {
        let describe = |(hook, cause): (&Hook, &String)| {
            let device = snapshot.device(hook.device)?;
            Some((device.name.clone(), hook.point, cause.clone()))
        };
        self.failures.iter().filter_map(describe).collect()
    }

    /// Tells whether it attached where nothing of ours was. One device's refusal is recorded, not fatal.
    async fn attach(&mut self, hook: Hook, device: &Device) -> Result<bool> {
        let name = hook.point.program(device.framing);
        let program = match self.programs.load(name) {
            Ok(program) => program,
            Err(error) => {
                self.note_failure(hook, device, &error);
                return Ok(false);
            }
        };
        if self.pinned_programs.insert(name) {
            self.pins.pin_program(name, program.as_fd())?;
        }
        let present = self.hooks.inspect(hook).await.ok().flatten();
        if present.as_ref().map(|present| present.program_id)
            == Some(sys::program_id(program.as_fd())?)
        {
            return Ok(false);
        }
        match self.hooks.attach(hook, program.as_fd()).await {
            Ok(()) => {
                tracing::debug!(device = device.name, hook = hook.point.name(), "attached");
                self.failures.remove(&hook);
                return Ok(present.is_none());
            }
            // The device has gone since the snapshot, and the next pass will know.
            Err(_) if nix::net::if_::if_indextoname(hook.device).is_err() => {}
            Err(error) => self.note_failure(hook, device, &error),
        }
        Ok(false)
    }

    fn note_failure(&mut self, hook: Hook, device: &Device, error: &anyhow::Error) {
        let cause = match hook.point {
            Point::Xdp => format!("{error:#}; the next agent tries again"),
            _ => format!("{error:#}"),
        };
        if self.failures.insert(hook, cause.clone()).is_some() {
            return;
        }
        let device = device.name.as_str();
        if hook.point == Point::Xdp && self.mode == Mode::Auto {
            tracing::info!(device, "forwarding by TC, without XDP: {cause}");
        } else {
            tracing::warn!(device, hook = hook.point.name(), "cannot attach: {cause}");
        }
    }
}
