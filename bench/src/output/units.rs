//! Amounts in words.

pub use oxccl::algorithms::counted;

/// Three or four digits and a binary unit.
pub fn bytes(mut number: f64) -> String {
    let mut units = ["B", "KiB", "MiB", "GiB", "TiB"].as_slice();
    while number >= 1024.0 && units.len() > 1 {
        (number, units) = (number / 1024.0, &units[1..]);
    }
    let scale = match number {
        ..10.0 => 100.0,
        ..100.0 => 10.0,
        _ => 1.0,
    };
    format!("{} {}", (number * scale).round() / scale, units[0])
}
