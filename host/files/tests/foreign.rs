//! Files that are mistaken for a trace or a snapshot.

use flate2::{Compression, write::GzEncoder};
use pagequilt_files::{Error, ForeignKind, read};
use std::io::Write;

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[track_caller]
fn assert_named(bytes: &[u8], kind: ForeignKind) {
    let error = read(bytes).unwrap_err();
    assert!(matches!(error, Error::Foreign(found) if found == kind), "{error}");
    assert!(error.to_string().contains("_dump_snapshot("), "{error}");
}

#[test]
fn text_of_another_kind_is_named_however_it_was_saved() {
    for (text, kind) in [
        ("\n{\n  \"schemaVersion\": 1,\n  \"traceEvents\": []}", ForeignKind::ProfilerTrace),
        (r#"[{"name": "aten::mm", "ph": "X"}]"#, ForeignKind::ProfilerTrace),
        (r#"{"segments":[],"device_traces":[[]]}"#, ForeignKind::SnapshotAsText),
        ("[{'device': 0, 'total_size': 512}]", ForeignKind::SnapshotAsText),
        ("[[1, 2], [[0, 512]]]", ForeignKind::Json),
        ("<!DOCTYPE html>\n<script>\nconst local_files = []\n</script>", ForeignKind::ViewerPage),
        ("\n<!doctype html><title>Sign in</title>", ForeignKind::Markup),
        ("|====|\n|  PyTorch CUDA memory summary, device ID 0  |", ForeignKind::MemorySummary),
        ("version https://git-lfs.github.com/spec/v1\nsize 9", ForeignKind::LfsPointer),
    ] {
        let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in
            [text.into(), format!("\u{feff}{text}").into(), utf16, gzipped(text.as_bytes())]
        {
            assert_named(&bytes, kind);
        }
    }
    let one_long_line = format!(r#"{{"segments": [{}0]}}"#, "0, ".repeat(100_000));
    assert_named(one_long_line.as_bytes(), ForeignKind::SnapshotAsText);
}

#[test]
fn archives_and_old_pickles_are_named() {
    let trace = b"op,id,bytes,stream\nalloc,1,8,0\n";
    assert_named(&[&[b'x'; 257][..], b"ustar\0", trace].concat(), ForeignKind::Packed("tar"));
    assert_named(&gzipped(&gzipped(trace)), ForeignKind::Packed("gzip twice"));
    assert_named(b"\x28\xb5\x2f\xfd\x04\x58", ForeignKind::Packed("zstd"));
    assert_named(b"PK\x03\x04\0\0\x08\x08\xff", ForeignKind::Zip);
    assert_named(b"(dp0\nVsegments\np1\n(lp2\ns.", ForeignKind::OldPickle);
}

#[test]
fn a_traces_title_may_start_with_a_bracket() {
    assert!(read(&b"{\"run\": 1}\nop,id,bytes\nalloc,1,8\n"[..]).is_ok());
    for title in ["[run 1]", "<draft>"] {
        let error = read(format!("{title}\nop,id,size\n").as_bytes()).unwrap_err();
        assert!(error.to_string().contains("no `bytes` column"), "{error}");
    }
}
