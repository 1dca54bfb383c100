//! What only another kernel can show. `cargo xtask test --kernel` runs these in QEMU.

mod devices;
mod lifecycle;
mod networks;
mod pod;
