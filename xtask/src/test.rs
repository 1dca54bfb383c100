//! `cargo xtask test`: lints, then the tests on this kernel, under kubelets and on guest kernels.

use std::{path::Path, process::Stdio, thread};

use anyhow::{Context, Result, ensure};

use crate::{
    cargo::{self, Artifacts, chosen_binary_or},
    deploy,
    guest::{self, Selection, Suite, wire},
    process::{Run, step},
    root, run,
    setup::{
        self,
        kernel::{Kernel, Series},
    },
    static_link,
};

/// The integration tests that run in guests. `kernel` runs nowhere else.
const GUEST_TESTS: &[&str] = &["kernel", "packets"];
/// Those that `--wire` runs there in their place.
const WIRE_TESTS: &[&str] = &["frontends", "wire"];
const FIRST_TO_TEST_RUN_ON_A_DEVICE: (u32, u32) = (5, 16);

/// Each may have an API server of its own.
const MOST_TESTS_AT_ONCE: usize = 4;

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests whose names contain this, on this machine's kernel unless --kernel is given
    filter: Option<String>,
    /// Run only the guest tests, on this Debian kernel in QEMU; may be repeated
    #[arg(long, value_name = "SERIES")]
    kernel: Vec<Series>,
    #[command(flatten)]
    wire: wire::Options,
    /// Run only the tests of the image and the chart under real kubelets
    #[arg(long, conflicts_with = "kernel")]
    kubelet: bool,
    /// Run only the table of real networks, all of it: every network, both of kube-proxy's modes and ours
    #[arg(long, conflicts_with_all = ["kernel", "kubelet"])]
    networks: bool,
    /// Run only the long forms: the property test with many seeds, the heaviest loads, some cases in their other mode, and Linux 6.1
    #[arg(long, conflicts_with_all = ["kernel", "kubelet", "networks", "filter"])]
    long: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let filter = options.filter.as_deref();
    if options.kubelet {
        return test_under_kubelets(filter);
    }
    if options.networks {
        let table = format!("table::as_under_kube_proxy::{}", filter.unwrap_or_default());
        return run_long_form("networks", &["--include-ignored", &table]);
    }
    if options.long {
        for suite in ["packets", "faults", "wire", "cluster", "frontends"] {
            run_long_form(suite, &["--ignored"])?;
        }
        return test_in_guests(&[Series::Linux6_1], options);
    }
    if !options.kernel.is_empty() {
        return test_in_guests(&options.kernel, options);
    }
    let everything = filter.is_none();

    setup::bpf_toolchain()?;
    let prepare = || {
        setup::tests()?;
        if everything {
            quick_lints()?;
            setup::shipping::kubelets()?;
            setup::guests(Series::USUAL)?;
        }
        Ok(())
    };
    let nodeport = setup::during(prepare, || {
        step("Building the tests");
        let nodeport = Artifacts::build(&with_binary(GUEST_TESTS))?.binary("nodeport")?;
        setup::release::provide()?;
        cargo::command("test").arg("--no-run").run()?;
        Ok(nodeport)
    })?;
    thread::scope(|scope| {
        let linting = everything.then(|| scope.spawn(clippy_in_spare_time));
        test_on_host(&nodeport, filter)?;
        linting.map_or(Ok(()), |thread| {
            thread.join().expect("it reports its errors")
        })
    })?;
    if !everything {
        return Ok(());
    }
    step("Running the demonstration");
    run::task_in_lab("demo", &nodeport)?
        .stdin(Stdio::null())
        .run()?;
    test_under_kubelets(None)?;
    test_in_guests(Series::USUAL, options)
}

fn test_in_guests(series: &[Series], options: &Options) -> Result<()> {
    setup::bpf_toolchain()?;
    let kernels = setup::guests(series)?.into_iter();
    step("Building the guests' tests");
    let guests = kernels.map(|kernel| Ok((suite_for(&kernel, options)?, kernel)));
    guest::run_all(&guests.collect::<Result<Vec<_>>>()?)
}

fn suite_for(kernel: &Kernel, options: &Options) -> Result<Suite> {
    let filter = options.filter.as_deref();
    if options.wire.wire {
        ensure!(kernel.arch.is_native(), "--wire needs an x86-64 guest");
        setup::lab()?;
        let built = Artifacts::build(&with_binary(WIRE_TESTS))?;
        let tests = WIRE_TESTS.iter().map(|name| built.integration_test(name));
        let tests: Vec<_> = tests.collect::<Result<_>>()?;
        let chosen = wire::choose(&tests, kernel, filter, options.wire.sample)?;
        return Ok(Suite {
            nodeport: chosen_binary_or(|| built.binary("nodeport"))?,
            selection: Selection::Wire(chosen),
            tests,
        });
    }
    let (nodeport, built) = if kernel.arch.is_native() {
        let built = Artifacts::build(&with_binary(GUEST_TESTS))?;
        (chosen_binary_or(|| built.binary("nodeport"))?, built)
    } else {
        let tests = GUEST_TESTS.iter().flat_map(|name| ["--test", name]);
        let selection: Vec<_> = tests.chain(["--package=nodeport-lab"]).collect();
        let built = Artifacts::of_command(cargo::cross_build(kernel.arch)?, &selection)?;
        (
            chosen_binary_or(|| static_link::release(kernel.arch))?,
            built,
        )
    };
    let mut names = GUEST_TESTS.to_vec();
    if kernel.version < FIRST_TO_TEST_RUN_ON_A_DEVICE {
        println!(
            "[{}] NOT RUN packets: test runs on a chosen device need Linux 5.16",
            kernel.release
        );
        names.retain(|&name| name != "packets");
    }
    let tests = names.iter().map(|name| built.integration_test(name));
    Ok(Suite {
        nodeport,
        tests: tests.collect::<Result<_>>()?,
        selection: Selection::Own(filter.unwrap_or_default().to_owned()),
    })
}

fn with_binary(tests: &[&'static str]) -> Vec<&'static str> {
    let tests = tests.iter().flat_map(|name| ["--test", name]);
    tests.chain(["--bin", "nodeport"]).collect()
}

pub fn lint() -> Result<()> {
    quick_lints()?;
    clippy()
}

fn quick_lints() -> Result<()> {
    setup::bpf_toolchain()?;
    setup::linters()?;
    step("Checking the formatting");
    cargo::command("fmt").args(["--all", "--check"]).run()?;
    deploy::lint()
}

/// The tests leave the CPUs idle for about as long as a first run of clippy takes.
fn clippy_in_spare_time() -> Result<()> {
    // On Linux this is the thread's priority, which its children inherit.
    // SAFETY: the call takes no pointer.
    unsafe { nix::libc::nice(19) };
    clippy()
}

fn clippy() -> Result<()> {
    const DENY_WARNINGS: [&str; 3] = ["--", "-D", "warnings"];
    step("Running clippy");
    // `--all-targets` leaves out the tests that only guests and kubelets run.
    for selection in [
        vec!["--all-targets"],
        with_binary(GUEST_TESTS),
        with_binary(&["kubelet"]),
    ] {
        cargo::command("clippy")
            .args(selection)
            .args(DENY_WARNINGS)
            .run()?;
    }
    nodeport_build::bpf_cargo("clippy", &cargo::bpf_target_dir()?)?
        .args(DENY_WARNINGS)
        .run()
}

fn run_long_form(suite: &str, selection: &[&str]) -> Result<()> {
    setup::bpf_toolchain()?;
    setup::lab()?;
    step("Running the long form");
    let built = Artifacts::build(&["--test", suite, "--bin", "nodeport"])?;
    root::lab_command(built.integration_test(suite)?, &built.binary("nodeport")?)?
        .arg("--test-threads=2")
        .args(selection)
        .run()
}

fn test_under_kubelets(filter: Option<&str>) -> Result<()> {
    setup::bpf_toolchain()?;
    setup::shipping::kubelets()?;
    step("Testing under real kubelets");
    let built = Artifacts::build(&with_binary(&["kubelet"]))?;
    let for_images = root::assignment("NODEPORT_STATIC_BIN", static_link::for_tests(&built)?);
    root::lab_command(for_images, &built.binary("nodeport")?)?
        .arg(built.integration_test("kubelet")?)
        // A cluster takes both cores to start, and its steps say how far it has come.
        .args(["--test-threads=1", "--nocapture"])
        .args(filter)
        .run()
}

fn test_on_host(nodeport: &Path, filter: Option<&str>) -> Result<()> {
    step("Testing on this kernel");
    // Cargo compiles as the user and starts only the test executables through the runner.
    let launcher = root::lab_launcher(nodeport)?;
    let runner: Option<Vec<_>> = launcher.iter().map(|word| word.to_str()).collect();
    let runner = serde_json::to_string(&runner.context("a folder on PATH is not named in UTF-8")?)?;
    // Most tests spend much of their time waiting.
    let threads = (2 * thread::available_parallelism()?.get()).min(MOST_TESTS_AT_ONCE);
    cargo::command("test")
        .arg("--config")
        .arg(format!("target.'cfg(unix)'.runner={runner}"))
        .args(["--no-fail-fast", "--"])
        .arg(format!("--test-threads={threads}"))
        .args(filter)
        .run()
}
