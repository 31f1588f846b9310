//! Finding the smallest limit that a job completes under.

use pagequilt::MIB;

/// Limits are multiples of this: the smallest page and plain segment.
pub(super) const STEP: u64 = 2 * MIB;

/// Bisects between the bytes in use and the bytes that were reserved with no limit.
///
/// The limit found completes, and one step less does not. Placement changes with the limit, so a
/// still smaller one could complete by luck; nobody should rely on that one.
pub(super) fn smallest_limit<E>(
    requested: u64,
    reserved: u64,
    mut completes: impl FnMut(u64) -> Result<bool, E>,
) -> Result<Option<u64>, E> {
    // In steps. Every limit below `low` fails, as far as is known.
    let (mut low, mut high) = (requested.div_ceil(STEP), reserved.div_ceil(STEP));
    let most = 2 * high;
    while !completes(high * STEP)? {
        if high >= most {
            return Ok(None);
        }
        (low, high) = (high + 1, most);
    }
    while low < high {
        let middle = low.midpoint(high);
        if completes(middle * STEP)? {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    Ok(Some(high * STEP))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_finds_the_threshold_wherever_it_is() {
        let search =
            |needed| smallest_limit(10 * STEP - 5, 40 * STEP, |limit| Ok::<_, ()>(limit >= needed));
        for needed in (10..=80).map(|steps| steps * STEP) {
            assert_eq!(search(needed), Ok(Some(needed)));
        }
        assert_eq!(search(81 * STEP), Ok(None));
    }
}
