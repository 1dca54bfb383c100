//! The commands in a real terminal of 80 columns, and piped.

use anyhow::{Result, ensure};
use nodeport_lab::{terminal::Terminal, *};

use crate::support::*;

const LONGEST_NAME: &str = "a-name-of-sixty-three-letters-which-is-the-longest-that-one-has";

#[test]
fn everything_fits_and_only_a_terminal_gets_colour() -> Result<()> {
    let rig = running(&[])?;
    let (dead, live) = (rig.fresh_node_port(), rig.serve(rig.pods())?);
    rig.publish(
        &Service::new(LONGEST_NAME, dead)
            .target_port(80)
            .pods([rig.remote_pod()]),
    )?;
    let call = || {
        for (family, port) in [(Family::V4, dead), (Family::V6, live), (Family::V6, live)] {
            let target = rig.node().addresses.socket(family, port);
            Dial::new(&rig.client.namespace, Protocol::Tcp, target).ask()?;
        }
        anyhow::Ok(())
    };
    call()?;
    let start = |env: &str, line: &str| {
        let command = rig.agent.command(&Vec::from_iter(line.split(' ')))?;
        Terminal::run(&rig.node().namespace, env, &command)
    };
    let fits = |text: &str| {
        text.lines()
            .all(|line| line.trim_end().chars().count() <= 80)
    };

    let explain = format!("explain {dead}");
    for line in [
        "list",
        &format!("list --port {live}"),
        "flows",
        "preflight",
        "status",
        &explain,
    ] {
        let screen = start("", line)?.wait_for(&["\nexit "])?;
        ensure!(fits(&screen), "{screen}");
        let piped = rig.ask(line)?.stdout;
        // Piped sentences stay whole, for grep.
        ensure!(
            !piped.contains('\x1b') && (fits(&piped) || [&explain, "status"].contains(&line)),
            "{piped}"
        );
    }
    rig.ask("list -o wide")?.expect(
        0,
        &[&format!("default/{LONGEST_NAME}"), "UNANSWERED", " B "],
    )?;
    for (env, has_colour) in [("", true), ("NO_COLOR=1", false)] {
        let terminal = start(env, &explain)?;
        terminal.wait_for(&["is failing", "exit 1"])?;
        assert_eq!(terminal.has_red()?, has_colour);
    }

    let waiting = start("", "wait 30099 --for programmed")?;
    waiting.wait_for(&["waiting up to 30s until port 30099 is programmed: "])?;
    rig.cluster().apply(&Service::new("late", 30_099))?;
    let screen = waiting.wait_for(&["exit 0"])?;
    ensure!(
        screen.starts_with("Port 30099 is programmed") && !screen.contains("waiting"),
        "{screen}"
    );

    for (env, has_colour, key) in [("", true, "q"), ("NO_COLOR=1", false, "C-c")] {
        let top = start(env, "top --interval 200ms")?;
        let screen = eventually("top shows the rates", || {
            call()?;
            let screen = top.text()?;
            let failed = screen
                .lines()
                .find(|line| line.contains("default/a-name"))
                .and_then(|line| line.split_whitespace().nth(2));
            ensure!(failed.is_some_and(|rate| rate != "0"), "{screen}");
            Ok(screen)
        })?;
        assert_has(
            &screen,
            &[
                "Ports (12)",
                "Backends",
                "refusing",
                "(pod-b1 on node-b)",
                "Clients (2)",
                "198.51.100.2",
                "q quits",
            ],
        );
        ensure!(fits(&screen) && top.has_red()? == has_colour, "{screen}");
        top.type_keys(&[key])?;
        ensure!(!top.wait_for(&["exit 0"])?.contains("Backends"));
        // A terminal that was left raw would not echo.
        top.type_keys(&["echoed"])?;
        top.wait_for(&["echoed"])?;
    }

    call()?;
    let piped = rig.ask("top --interval 100ms")?;
    piped.expect(0, &["PACKETS/S", "BACKEND", "CLIENT", "198.51.100.2"])?;
    ensure!(
        fits(&piped.stdout) && !piped.stdout.contains('\x1b'),
        "{piped:?}"
    );
    std::thread::scope(|scope| {
        let measuring = scope.spawn(|| rig.ask("top --interval 500ms -o json"));
        while !measuring.is_finished() {
            call()?;
        }
        let rates = measuring.join().expect("no panic")?.json();
        let [first, second] = [0, 1].map(|rank| &rates["ports"][rank]);
        assert_eq!(
            [&first["port"], &second["port"]],
            [&format!("{live}/TCP6"), &format!("{dead}/TCP")]
        );
        assert!(
            first["failedPerSecond"] == 0.0 && second["failedPerSecond"].as_f64() > Some(0.0),
            "{rates}"
        );
        Ok(())
    })
}
