//! What only another kernel can show. `cargo xtask test --kernel` runs these in QEMU.

use std::process::Command;

#[test]
fn the_guest_offers_every_kind_of_device() {
    let script = "
        ip link add name left type veth peer right
        ip link add link left name left.7 type vlan id 7
        ip link add tunnel type vxlan id 1 dstport 4789
        ip tuntap add tun mode tun
        for kind in bond bridge dummy wireguard; do ip link add name my$kind type $kind; done
        tc qdisc add dev left clsact
        ethtool -K left tx off
        nft add table inet filter
        bpftool prog show";
    let output = Command::new("unshare")
        .args(["-n", "/bin/sh", "-exc", script])
        .output()
        .unwrap();
    let trace = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{trace}");
}
