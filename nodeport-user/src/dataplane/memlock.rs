//! Before Linux 5.11, maps and programs count against `RLIMIT_MEMLOCK`, for all of a user's processes together.

use aya::util::KernelVersion;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

fn applies() -> bool {
    KernelVersion::current().is_ok_and(|version| version < KernelVersion::new(5, 11, 0))
}

/// As far as this process may. If that is too little, [`explain`] says so.
pub(super) fn raise() {
    let set = |limit| setrlimit(Resource::RLIMIT_MEMLOCK, limit, limit);
    if applies() {
        _ = set(RLIM_INFINITY).or_else(|_| set(getrlimit(Resource::RLIMIT_MEMLOCK)?.1));
    }
}

/// Adds the cure to an error that the limit may have caused. The kernel reports it as a lack of rights.
pub(super) fn explain(error: anyhow::Error) -> anyhow::Error {
    let is_refusal = (error.chain())
        .filter_map(|cause| cause.downcast_ref::<std::io::Error>())
        .any(|cause| cause.raw_os_error() == Some(libc::EPERM));
    match getrlimit(Resource::RLIMIT_MEMLOCK) {
        Ok((limit, _)) if is_refusal && applies() && limit != RLIM_INFINITY => {
            error.context(format!(
                "this kernel counts BPF memory against RLIMIT_MEMLOCK, which is {} KiB and cannot be \
                 raised; add CAP_SYS_RESOURCE, as the chart's raiseMemlock=true does",
                limit / 1024
            ))
        }
        _ => error,
    }
}
