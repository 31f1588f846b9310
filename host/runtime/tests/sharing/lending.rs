//! Exporters and importers.

use crate::rig::{
    LONG, Party, SHORT, cuda, each, files_in, private_folder, processes, sharing_profiles,
};
use pagequilt_runtime::hal::{ErrorKind, Graphs, Transfer};
use pagequilt_runtime::mock::{Call, Fault, Lag};
use pagequilt_runtime::share::wire::{Message, Socket};
use pagequilt_runtime::share::{Exporter, Importer, ShareError, Ticket, Transport};
use pagequilt_runtime::{Address, Error, KIB, MIB, PoolOptions, Request};
use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::ops::Deref;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

/// An exporter whose threads end before its allocator is judged.
struct Lender(Exporter);

impl Deref for Lender {
    type Target = Exporter;

    fn deref(&self) -> &Exporter {
        &self.0
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.0.wait_until_idle(LONG).unwrap();
        }
    }
}

fn lender(party: &Party) -> Lender {
    Lender(Exporter::new(&party.allocator).unwrap())
}

fn importer(party: &Party) -> Importer {
    Importer::new(&party.allocator)
}

/// A ticket for a block that has been freed, and the block's address.
fn lend(party: &Party, exporter: &Exporter, bytes: u64) -> (Ticket, Address) {
    let block = party.filled(bytes, 7);
    let lent = (exporter.export(&block).unwrap().into_ticket(), block.address());
    party.free(block).unwrap();
    lent
}

fn ask(socket: &mut Socket, bytes: &[u8]) -> Message {
    socket.send(bytes, None, LONG).unwrap();
    Message::parse(&socket.receive(LONG).unwrap().bytes).unwrap()
}

fn token_and_socket(ticket: &Ticket) -> (u64, PathBuf) {
    let text = ticket.to_string();
    let (token, socket) = text.split_once('@').unwrap();
    (u64::from_str_radix(token, 16).unwrap(), socket.into())
}

/// Takes a lease, and maps nothing.
fn redeem(ticket: &Ticket) -> Socket {
    let (token, path) = token_and_socket(ticket);
    let mut socket = Socket::connect(&path, LONG).unwrap();
    let grant = ask(&mut socket, &Message::Request { token }.to_bytes());
    assert!(matches!(grant, Message::Grant { blocks: 1, .. }));
    socket.receive(LONG).unwrap();
    socket
}

#[test]
fn a_block_travels_as_descriptors_over_the_socket_under_every_profile() {
    for settings in sharing_profiles() {
        let ([a, b], folder) = (processes(settings), private_folder());
        let exporter = Lender(Exporter::in_folder(&a.allocator, folder.path()).unwrap());
        let (ticket, address) = lend(&a, &exporter, 40 * MIB);
        let import = importer(&b).import(&ticket.to_string().parse().unwrap()).unwrap();
        assert_eq!((b.word_in(import.blocks()[0].span), a.keeps(address)), (7, true));
        assert!(matches!(importer(&b).import(&ticket), Err(ShareError::Refused(_))));
        drop((import, exporter));
        assert_eq!((files_in(&folder), a.mock.open_descriptors()), (0, 0));
        [a, b].iter().for_each(Party::assert_empty);
    }
}

#[test]
fn a_block_is_pending_until_its_export_and_every_import_have_ended() {
    let [a, b, c] = processes(cuda());
    let (exporter, block) = (lender(&a), a.filled(MIB, 7));
    let (export, address) = (exporter.export(&block).unwrap(), block.address());
    a.free(block).unwrap();
    let (twice, once) = (importer(&b), importer(&c));
    let imports = [&twice, &twice, &once].map(|it| it.import(export.ticket()).unwrap());
    assert_eq!(
        (imports[0].blocks()[0].span, b.mock.calls(Call::Map)),
        (imports[1].blocks()[0].span, 1)
    );
    drop(export);
    for import in imports {
        assert!(a.keeps(address));
        import.release().unwrap();
    }
    assert!(!a.keeps(address));
}

#[test]
fn a_withdrawn_ticket_ends_its_lease() {
    let [a, b] = processes(cuda());
    let exporter = lender(&a);
    let (ticket, address) = lend(&a, &exporter, MIB);
    assert!(matches!(exporter.wait_until_idle(SHORT), Err(ShareError::TimedOut)));
    assert_eq!([(); 2].map(|()| exporter.withdraw(&ticket)), [true, false]);
    assert!(!a.keeps(address));
    assert!(matches!(importer(&b).import(&ticket), Err(ShareError::Refused(_))));
}

#[test]
fn a_block_freed_under_an_importers_queued_write_is_not_reused() {
    let [a, b] = processes(cuda().lag(Lag::Manual));
    let exporter = lender(&a);
    let (ticket, address) = lend(&a, &exporter, 16 * MIB);
    let import = importer(&b).import(&ticket).unwrap();
    b.mock.fill(b.handle(), import.blocks()[0].span.address(), 16 * MIB, 2).unwrap();
    assert_ne!(a.filled(16 * MIB, 3).address(), address);
    assert_eq!((a.trim(), b.mock.queued(b.handle())), (Ok(0), 1));
    import.release_after(&[b.stream]).unwrap();
    assert_eq!((b.mock.queued(b.handle()), a.trim()), (0, Ok(16 * MIB)));
}

#[test]
fn ten_thousand_small_blocks_take_only_their_pages_and_no_descriptor() {
    let [a, b] = processes(cuda());
    let (exporter, importer) = (lender(&a), importer(&b));
    let pool = a.create_pool(PoolOptions::default().shareable()).unwrap();
    let request = Request::new(KIB, a.stream).in_pool(pool);
    let imports: Vec<_> = (0..10_000)
        .map(|_| exporter.export(&a.allocate_with(request).unwrap()).unwrap().into_ticket())
        .map(|ticket| importer.import(&ticket).unwrap())
        .collect();
    let books = b.mock.books();
    assert_eq!((books.mappings, books.address_space_bytes), (5, 64 * MIB));
    assert_eq!((a.mock.calls(Call::ExportPage), b.mock.open_descriptors()), (5, 0));
    drop(imports);
    b.assert_empty();
}

#[test]
fn a_pool_brings_the_blocks_that_are_live_in_it() {
    let [a, b] = processes(cuda());
    let (exporter, (near, far)) =
        (Lender(Exporter::without_socket(&a.allocator)), Socket::pair().unwrap());
    exporter.serve(near).unwrap();
    let importer = Importer::over(&b.allocator, far);
    let blocks =
        [(KIB, 0), (20 * MIB, 1), (600 * MIB, 2)].map(|(bytes, word)| a.filled(bytes, word));
    a.free(a.filled(KIB, 9)).unwrap();
    let export = exporter.export_pool(a.default_pool()).unwrap();
    let pool = importer.import(export.ticket()).unwrap();
    assert_eq!(pool.blocks().len(), 3);
    for (word, block) in (0..).zip(&blocks) {
        let found = pool.blocks().iter().find(|it| it.source == block.address()).unwrap();
        assert_eq!((found.span.size(), b.word_in(found.span)), (block.size(), word));
    }
}

#[test]
fn threads_import_the_same_pages_at_once() {
    let [a, b] = processes(cuda());
    let (exporter, importer) = (lender(&a), importer(&b));
    let export = exporter.export(&a.filled(40 * MIB, 7)).unwrap();
    each(0..4, |_, _| {
        for _ in 0..25 {
            assert_eq!(b.word_in(importer.import(export.ticket()).unwrap().blocks()[0].span), 7);
        }
    });
    b.assert_empty();
}

#[test]
fn a_release_during_a_capture_is_done_later() {
    let [a, b] = processes(cuda());
    let (exporter, importer) = (lender(&a), importer(&b));
    let (ticket, address) = lend(&a, &exporter, MIB);
    let import = importer.import(&ticket).unwrap();
    b.mock.begin_capture(b.handle()).unwrap();
    assert!(matches!(import.release(), Err(ShareError::Allocator(Error::Capturing))));
    b.mock.release_graph(b.mock.end_capture(b.handle()).unwrap()).unwrap();
    assert!(a.keeps(address));
    importer.retry_releases().unwrap();
    assert!(!a.keeps(address));
}

#[test]
fn a_lease_outlives_its_exporter() {
    let [a, b] = processes(cuda());
    let exporter = Exporter::new(&a.allocator).unwrap();
    let (ticket, address) = lend(&a, &exporter, MIB);
    let import = importer(&b).import(&ticket).unwrap();
    drop(exporter);
    assert!(matches!(importer(&b).import(&ticket), Err(ShareError::Closed)));
    assert!(a.keeps(address));
    drop(import);
    assert!(!a.keeps(address));
}

#[test]
fn nonsense_gets_an_answer_and_ends_no_lease() {
    let [a] = processes(cuda());
    let exporter = lender(&a);
    let (ticket, address) = lend(&a, &exporter, MIB);
    let (mut socket, token) = (redeem(&ticket), token_and_socket(&ticket).0);
    for (bytes, reason) in [
        (Vec::new(), "too short"),
        (b"PQLT\x09\0\x04\0".to_vec(), "version 9"),
        (Message::Data(vec![0; 5000]).to_bytes(), "too long"),
        (Message::Want { token, block: 1, page: 0 }.to_bytes(), "out of turn"),
        (Message::Want { token, block: 0, page: 1 }.to_bytes(), "page number"),
        (Message::Release { token: !token }.to_bytes(), "out of turn"),
    ] {
        let answer = ask(&mut socket, &bytes);
        assert!(matches!(&answer, Message::Failed(text) if text.contains(reason)), "{answer:?}");
    }
    assert!(a.keeps(address));
}

#[test]
fn a_silent_exporter_is_a_time_out() {
    let ([b], (_near, far)) = (processes(cuda()), Socket::pair().unwrap());
    let importer = Importer::over(&b.allocator, far).timeout(SHORT);
    let ticket = "0000000000000001@".parse().unwrap();
    assert!(matches!(importer.import(&ticket), Err(ShareError::TimedOut)));
    assert!(matches!(importer.import(&ticket), Err(ShareError::Broken)));
}

#[test]
fn a_failure_at_any_driver_call_on_either_side_leaks_nothing() {
    for (settings, side) in sharing_profiles().flat_map(|it| [(it, 0), (it, 1)]) {
        for k in 1.. {
            let parties @ [a, b] = &processes(settings);
            let (exporter, importer) = (lender(a), importer(b));
            let (ticket, _) = lend(a, &exporter, 20 * MIB);
            parties[side].mock.inject(Fault::nth(k).with(ErrorKind::Other));
            if let Err(error) = importer.import(&ticket) {
                assert!(error.to_string().contains("failed: driver error"), "{error}");
            }
            importer.retry_releases().unwrap();
            parties[side].mock.clear_faults();
            drop(exporter);
            parties.iter().for_each(Party::assert_empty);
            assert_eq!(a.mock.open_descriptors(), 0);
            if parties[side].mock.faults_fired() == 0 {
                break;
            }
        }
    }
}

/// Runs the test `name` again in a child process, until that prints a line that starts with `>`.
fn start_victim(name: &str, task: &str) -> (Child, String) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", name, "--nocapture"]).env("VICTIM", task);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
    let said = lines.find_map(|line| line.strip_prefix('>').map(str::to_owned)).unwrap();
    (child, said)
}

fn await_death(last_words: &str) {
    println!("\n>{last_words}");
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

fn kill(mut child: Child) {
    child.kill().unwrap();
    child.wait().unwrap();
}

#[test]
fn a_killed_importer_ends_its_lease() {
    if let Ok(ticket) = std::env::var("VICTIM") {
        let _socket = redeem(&ticket.parse().unwrap());
        return await_death("");
    }
    let [a] = processes(cuda());
    let exporter = lender(&a);
    let (ticket, address) = lend(&a, &exporter, MIB);
    let (child, _) = start_victim("lending::a_killed_importer_ends_its_lease", &ticket.to_string());
    assert!(a.keeps(address));
    kill(child);
    exporter.wait_until_idle(LONG).unwrap();
    assert!(!a.keeps(address));
}

#[test]
fn a_killed_exporter_is_reported_and_its_socket_removed() {
    let [party] = processes(cuda());
    if let Ok(folder) = std::env::var("VICTIM") {
        let exporter = Exporter::in_folder(&party.allocator, folder).unwrap();
        return await_death(&lend(&party, &exporter, MIB).0.to_string());
    }
    let (name, folder) =
        ("lending::a_killed_exporter_is_reported_and_its_socket_removed", private_folder());
    let (child, ticket) = start_victim(name, folder.path().to_str().unwrap());
    kill(child);
    assert_eq!(files_in(&folder), 1);
    assert!(matches!(importer(&party).import(&ticket.parse().unwrap()), Err(ShareError::Closed)));
    assert_eq!(files_in(&folder), 0);
}

#[test]
fn one_ticket_gives_no_hint_of_the_next() {
    let [party] = processes(cuda());
    let (exporter, block) = (lender(&party), party.filled(MIB, 7));
    let token = |_| token_and_socket(exporter.export(&block).unwrap().ticket()).0;
    let tokens: Vec<_> = (0..64).map(token).collect();
    let steps: HashSet<_> = tokens.windows(2).map(|pair| pair[1].wrapping_sub(pair[0])).collect();
    assert_eq!(steps.len(), 63, "{tokens:x?}");
    let bits_that_vary = tokens.iter().fold(0, |bits, token| bits | (token ^ tokens[0]));
    assert_eq!(bits_that_vary, u64::MAX);
}
