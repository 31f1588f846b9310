use crate::*;
use pagequilt::GIB;
use pagequilt::hal::{HostMemory, PlainMemory, Probe, Transfer};

#[test]
fn random_work_agrees_with_an_array_of_bytes() {
    const SMALL: u64 = 256;
    const SPAN: u64 = 8 * SMALL;
    let rig = Rig::on(MockDevice::builder(Profile::Cuda).granularity(SMALL).build());
    let Rig { ref gpu, a, base, .. } = rig;
    for offset in (0..SPAN).step_by(SMALL as usize) {
        let page = gpu.create_page(SMALL, PageFlags::empty()).unwrap();
        gpu.map(past(base, offset), SMALL, page).unwrap();
    }
    gpu.grant_access(base, SPAN, rig.own()).unwrap();
    gpu.fill(a, base, SPAN, 0).unwrap();
    let host = gpu.allocate_host(SPAN).unwrap();

    let mut random = fastrand::Rng::with_seed(1);
    let (mut model, mut seen) = ([0; SPAN as usize], [0; SPAN as usize]);
    let (mut passes, mut failures) = (0, 0);
    for _ in 0..3000 {
        let bytes = if random.bool() { random.u64(..6) } else { random.u64(..700) };
        let [from, to] = [(); 2].map(|()| random.u64(..=SPAN - bytes));
        let range = |start: u64| start as usize..(start + bytes) as usize;
        let word = [0x0403_0201, 0x0104_0302, 0x0101_0101_u32][random.usize(..3)];
        let filled: Vec<u8> = range(to).map(|at| word.to_le_bytes()[at % 4]).collect();
        match random.u8(..6) {
            0 | 1 => {
                gpu.fill(a, past(base, to), bytes, word).unwrap();
                model[range(to)].copy_from_slice(&filled);
            }
            2 => {
                random.fill(&mut model[range(to)]);
                gpu.write(a, &model[range(to)], past(base, to)).unwrap();
            }
            3 if from.abs_diff(to) >= bytes => {
                gpu.copy(a, past(base, from), past(base, to), bytes).unwrap();
                model.copy_within(range(from), to as usize);
            }
            3 => {
                let offset = random.u64(..=SPAN - bytes);
                gpu.save(a, past(base, from), host, offset, bytes).unwrap();
                gpu.restore(a, host, offset, past(base, to), bytes).unwrap();
                model.copy_within(range(from), to as usize);
            }
            _ => {
                gpu.check(a, past(base, to), bytes, word).unwrap();
                *(if model[range(to)] == filled { &mut passes } else { &mut failures }) += 1;
                assert_eq!(gpu.mismatches(), Ok(failures));
            }
        }
        gpu.read(a, past(base, to), &mut seen[range(to)]).unwrap();
        assert_eq!(seen[range(to)], model[range(to)]);
    }
    assert!(passes > 50 && failures > 50, "{passes} passed and {failures} failed");
    rig.expect(&vec![ViolationKind::WrongContents; failures as usize]);
}

#[test]
fn one_wrong_byte_in_the_whole_device_is_found() {
    let Rig { gpu, a, .. } = Rig::idle();
    let at = gpu.allocate(80 * GIB).unwrap();
    gpu.fill(a, at, 80 * GIB, 7).unwrap();
    gpu.check(a, at, 80 * GIB, 7).unwrap();
    assert_eq!(gpu.mismatches(), Ok(0));
    gpu.write(a, &[1], past(at, 41 * GIB + 1)).unwrap();
    gpu.check(a, at, 80 * GIB, 7).unwrap();
    assert_eq!(gpu.mismatches(), Ok(1));
}

#[test]
fn new_memory_is_not_zero() {
    let rig = Rig::idle();
    rig.gpu.check(rig.a, rig.back(0), 4, 0).unwrap();
    rig.expect(&[ViolationKind::WrongContents]);
}

#[test]
fn the_arena_takes_work_and_nothing_else_does() {
    let gpu = MockDevice::builder(Profile::Arena).total_bytes(GIB).build();
    assert!(gpu.plain_memory().is_none() && gpu.virtual_memory().is_none());
    let ((at, bytes), stream) = (gpu.arena().unwrap(), gpu.create_stream().unwrap());
    gpu.fill(stream, at, bytes, 3).unwrap();
    gpu.check(stream, at, GIB, 3).unwrap();
    gpu.release_stream(stream).unwrap();
    gpu.assert_clean();
    assert!(gpu.fill(gpu.default_stream(), at, bytes + 1, 3).is_err());
}
