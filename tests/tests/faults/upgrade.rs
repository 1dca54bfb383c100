//! Other versions meet the pins of this one.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Result, ensure};
use nodeport_common::{CURRENT_TABLE, PREVIOUS_TABLE};
use nodeport_lab::{rig::Rig, *};

use crate::{setup::*, versions};

#[test]
fn flows_survive_other_programs_and_table_sizes_by_xdp() -> Result<()> {
    flows_survive_other_programs_and_table_sizes(Mode::Xdp)
}

#[test]
fn flows_survive_other_programs_and_table_sizes_by_tc() -> Result<()> {
    flows_survive_other_programs_and_table_sizes(Mode::Tc)
}

fn flows_survive_other_programs_and_table_sizes(mode: Mode) -> Result<()> {
    let rig = start(mode, &["--max-flows", "50000"])?;
    let (this, next) = (tools::nodeport()?, versions::equivalent(&rig.sandbox)?);
    let mut idle = Vec::new();
    for path in rig.paths(&[Protocol::Tcp]) {
        idle.push((path, path.open()?));
    }
    let roll = |binary: &Path, flows: u64| {
        rig.agent
            .stand_by(binary, &["--max-flows", &flows.to_string()])?
            .succeed(&rig.agent)?;
        wait_for_table_size(&rig, flows)?;
        attached_programs(&rig)
    };

    let original = attached_programs(&rig)?;
    Load::on(every_route(&rig)).survives(|load| {
        let upgraded = roll(&next, 100_000)?;
        ensure!(upgraded.is_disjoint(&original), "an old program still runs");
        load.round()?;
        ensure!(roll(&this, 50_000)? == original, "the roll-back is partial");
        Ok(())
    })?;
    idle.iter_mut()
        .try_for_each(|(path, connection)| path.ask(connection).map(drop))
}

/// The hashes of their instructions.
fn attached_programs(rig: &Rig) -> Result<BTreeSet<String>> {
    let mut tags = BTreeSet::new();
    let status = rig.agent.status()?;
    let interfaces = status["interfaces"].as_array().into_iter().flatten();
    let hooks =
        interfaces.flat_map(|interface| interface["hooks"].as_array().into_iter().flatten());
    for id in hooks
        .map(|hook| hook["programId"].to_string())
        .collect::<BTreeSet<_>>()
    {
        let line = format!("bpftool --json prog show id {id}");
        let shown: serde_json::Value = serde_json::from_str(&rig.node().namespace.run(&line)?)?;
        tags.insert(shown["tag"].to_string());
    }
    ensure!(tags.len() >= 2, "{status}");
    Ok(tags)
}

#[test]
fn a_version_that_cannot_load_or_read_the_pins_leaves_them_forwarding() -> Result<()> {
    let rig = start(Mode::Xdp, &[])?;
    let broken = versions::unloadable(&rig.sandbox)?;
    let fails_to_load = || {
        let output = rig
            .agent
            .run_command_of(&broken, &["--max-flows", "10"])?
            .output()?;
        let printed = String::from_utf8(output.stderr)?;
        let is_told = printed.contains("the kernel rejected");
        ensure!(output.status.code() == Some(2) && is_told, "{printed}");
        Ok(())
    };
    let layout = rig.agent.pin_dir().join("layout");
    let original = attached_programs(&rig)?;

    Load::on(every_route(&rig)).survives(|load| {
        fails_to_load()?;
        rig.publish(&Service::new("later", rig.fresh_node_port()).pods(&rig.node().pods))?;
        rig.agent.stop()?;
        fails_to_load()?;
        ensure!(attached_programs(&rig)? == original);
        load.round()?;

        rig.node().namespace.run(&format!(
            "bpftool map update pinned {} key 0 0 0 0 value 99 0 0 0",
            layout.display()
        ))?;
        let message = refusal(rig.agent.run_command(&[])?)?;
        let is_told = message.contains("layout 99") && message.contains("nodeport uninstall");
        ensure!(is_told, "{message}");
        Ok(())
    })?;

    let ours = rig.agent.pinned_objects()?;
    rig.agent.command(&["uninstall"])?.read()?;
    eventually("the unknown layout is gone", || {
        let node = &rig.node().namespace;
        ours.iter().try_for_each(|object| object.ensure_gone(node))
    })
}

#[test]
fn pins_of_this_layout_may_lack_a_map_that_came_later() -> Result<()> {
    let rig = start(Mode::Tc, &[])?;
    let pin = rig.sandbox.outside(rig.agent.pin_dir().join("fragments"));
    Load::on(every_route(&rig)).survives(|_| {
        rig.agent.stop()?;
        std::fs::remove_file(&pin)?;
        rig.agent.start(&[])
    })?;
    ensure!(pin.exists());
    Ok(())
}

#[test]
fn an_old_kernel_is_refused_in_one_line() -> Result<()> {
    let node = Sandbox::new()?.namespace("node")?;
    // Where Ubuntu states its kernel's version, and so the first place that is looked at.
    let script = "mount -t tmpfs none /proc
        echo Ubuntu 5.4.0-1-generic 5.4.0 > /proc/version_signature
        exec \"$0\" run --node-name node --pin-dir \"$1\"/pins";
    let mut shell = node.command("sh")?;
    shell.args(["-ec", script]).arg(tools::nodeport()?);
    shell.arg(Sandbox::BPFFS);
    let message = refusal(shell)?;
    ensure!(
        message.contains("5.4.0 is too old") && message.contains("5.10 or later"),
        "{message}"
    );
    Ok(())
}

/// A resize lasts milliseconds, so the states in which a kill can leave it are set up by hand.
#[test]
fn a_resize_that_was_cut_short_loses_nothing_and_is_finished() -> Result<()> {
    let rig = start(Mode::Tc, &["--max-flows", "50000"])?;
    let (pins, flows) = (rig.agent.pin_dir(), show(&rig, "map", "flows")?);
    let install = |index: u32, table: &str| {
        rig.node().namespace.run(&format!(
            "bpftool map update pinned {} key {index} 0 0 0 value pinned {}",
            pins.join("flow_tables").display(),
            pins.join(table).display()
        ))
    };
    Load::on(every_route(&rig)).survives(|load| {
        rig.agent.kill();
        create_like(&rig, &flows, "flows_next", 120_000)?;
        install(PREVIOUS_TABLE, "flows")?;
        load.round()?;
        install(CURRENT_TABLE, "flows_next")?;
        load.round()?;
        // The next agent wants yet another size.
        rig.agent.start(&["--max-flows", "70000"])?;
        wait_for_table_size(&rig, 70_000)
    })?;
    ensure!(!rig.sandbox.outside(pins.join("flows_next")).exists());
    ensure!(!rig.agent.log()?.contains("WARN"), "{}", rig.agent.log()?);
    Ok(())
}
