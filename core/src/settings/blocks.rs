//! The limits on a rank's thread blocks and FIFOs.

use super::syntax::{Correction, ParseResult, leading_integer, number};
use super::variables::Variables;

/// What NCCL's sizes and channel counts hold when they are not set.
pub(super) const UNSET: i64 = -2;

/// The fewest and the most blocks. NCCL has had three names for each limit. All are obeyed, and an
/// upper limit beats a lower one.
pub(super) fn limits(set: &mut Variables) -> (Option<u32>, Option<u32>) {
    let mut read = |variable, expected, adjust: fn(i64) -> Option<i64>| {
        let adjust = |number| u32::try_from(adjust(number)?.min(u32::MAX.into())).ok();
        let blocks = set.read(variable, "a count that suits each call", |text| {
            number(text, Some(UNSET), expected, adjust)
        });
        blocks.map(|blocks| (blocks, variable))
    };
    let (positive, raised) = (|it| (it > 0).then_some(it), |it: i64| Some(it.max(1)));
    let least = [
        read("NCCL_MIN_CTAS", "a number from 1", positive),
        read("NCCL_MIN_NCHANNELS", "a number from 0", Some),
        read("NCCL_MIN_NRINGS", "a number from 0", Some),
    ];
    let most = [
        read("NCCL_MAX_CTAS", "a number from 1", positive),
        read("NCCL_MAX_NCHANNELS", "a number from 1", raised),
        read("NCCL_MAX_NRINGS", "a number from 1", raised),
    ];
    let least = least.into_iter().flatten().max().filter(|it| it.0 > 0);
    let most = most.into_iter().flatten().min();
    if let Some(((least, lower), (most, upper))) = least.zip(most)
        && least > most
    {
        set.warn(format_args!(
            "{lower}={least}: that is more than {upper}; using {most}"
        ));
        return (Some(most), Some(most));
    }
    (least.map(|it| it.0), most.map(|it| it.0))
}

/// `NCCL_BUFFSIZE`. NCCL keeps it in an `int`, and reads `8M` as 8 bytes.
pub(super) fn buffer_bytes(text: &str) -> ParseResult<usize> {
    match leading_integer(text) {
        Some((UNSET, true)) => Ok(None),
        Some((bytes @ 1..=0x7fff_ffff, true)) => Ok(Some(bytes as usize)),
        _ => Err(Correction::unset(
            "expected a number of bytes from 1 to 2147483647, with no size suffix",
        )),
    }
}
