//! The objects of backups: what `create` uploads, what `verify` finds, and what `prune` deletes.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use raudal::protocol::wire::*;

use crate::support::*;

#[test]
fn a_later_backup_uploads_only_what_is_new_and_prune_keeps_what_it_shares() {
    let node = Node::start(1, &[]);
    let [mut kept, mut deleted] = [(); 2].map(|()| node.new_partition(&[]));
    let [first, other, second] = [["a"], ["b"], ["c"]].map(|values| batch(&values));
    kept.append(&first);
    deleted.append(&other);
    let backups = Backups::empty();
    let (oldest, uploaded_bytes) = backups.create(&node);
    assert_eq!(uploaded_bytes as usize, first.len() + other.len());
    assert_eq!(backups.create(&node).1, 0);
    kept.append(&second);
    node.run(&format!("topic delete {}", deleted.topic.name), "");
    let (newest, uploaded_bytes) = backups.create(&node);
    assert_eq!(uploaded_bytes as usize, second.len());
    assert!(backups.spawn("list", None).assert_succeeds().contains(&oldest));
    let is_private = |path| fs::metadata(path).unwrap().permissions().mode() & 0o077 == 0;
    assert!(
        backups
            .files("")
            .into_iter()
            .chain([backups.dir()])
            .all(is_private)
    );

    let files = backups.files("");
    let planned = backups.run("prune --keep 1 --dry-run", None);
    assert_eq!(backups.files(""), files);
    assert_eq!(backups.run("prune --keep 1", None), planned);
    assert_eq!(planned[0]["removed"][0], oldest);
    let counts = [".manifest", ".list", ".log", ".index"].map(|suffix| backups.files(suffix).len());
    assert_eq!(counts, [1, 1, 2, 2]);
    assert_eq!(backups.run("verify --all", None)[0]["intact"][0], newest);
    assert_eq!(backups.copy_of(&kept.topic, &node).committed(), ["a", "c"]);
}

#[test]
fn a_damaged_or_missing_object_is_named_and_never_restored() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    partition.put(0, "k=a");
    let backups = Backups::empty();
    backups.create(&node);
    let restore = format!("restore --topic {} --as copy", partition.topic.name);
    for suffix in [".manifest", ".list", ".log", ".index"] {
        let path = backups.files(suffix).remove(0);
        let name = path.to_str().unwrap();
        let intact = fs::read(&path).unwrap();
        // In a batch, this byte belongs to the leader epoch, which the batch's own checksum does not cover.
        let mut flipped = intact.clone();
        flipped[15] ^= 1;
        let damages = [
            Some(flipped),
            Some(intact[..20].to_vec()),
            Some(intact.repeat(2)),
            None,
        ];
        for damaged in damages
            .into_iter()
            .filter(|damaged| damaged.is_some() || suffix != ".manifest")
        {
            match damaged {
                Some(bytes) => fs::write(&path, bytes).unwrap(),
                None => fs::remove_file(&path).unwrap(),
            }
            let mut verify = backups.spawn("verify", None);
            verify.assert_fails_with(&["found 1 missing or damaged object"]);
            assert!(String::from_utf8(verify.stdout()).unwrap().contains(name));
            if suffix != ".index" {
                backups.spawn(&restore, Some(&node)).assert_fails_with(&[name]);
            }
        }
        fs::write(&path, intact).unwrap();
    }
    let mut copy = node.partition(&node.topic_named("copy"), 0);
    assert_eq!(copy.fetch(0), Err(ErrorCode::NOT_LEADER_OR_FOLLOWER));
    backups.run(&restore, Some(&node));
    assert_eq!(copy.committed(), ["a"]);
}

#[test]
fn a_new_backup_replaces_a_missing_object_and_a_full_one_replaces_a_damaged_one() {
    let node = Node::start(1, &[]);
    node.new_partition(&[]).put(0, "k=a");
    let backups = Backups::empty();
    let (_, size_bytes) = backups.create(&node);
    let path = backups.files(".log").remove(0);
    fs::remove_file(&path).unwrap();
    assert_eq!(backups.create(&node).1, size_bytes);
    fs::write(&path, vec![0; size_bytes as usize]).unwrap();
    backups.run("create --full", Some(&node));
    backups.run("verify --all", None);

    let files = backups.files("");
    fs::write(backups.files(".list").pop().unwrap(), "damaged").unwrap();
    (backups.spawn("prune --keep 1", None)).assert_fails_with(&["cannot tell which objects", "is damaged"]);
    assert_eq!(backups.files(""), files);
}

#[test]
fn a_killed_backup_is_resumed_and_keeps_prune_away_until_its_marker_expires() {
    let (gate, node) = Gate::with_node(&[]);
    let mut partition = node.new_partition(&[]);
    let batch = bulky_batch(1_000_000);
    (0..22).for_each(|_| _ = partition.append(&batch));
    let backups = Backups::empty();
    // Five fetches of four batches fill the first segment, which takes 17.
    let backup = gate.stop_at::<FetchRequest>(5, || backups.spawn("create", Some(&node)));
    (backups.spawn("prune --keep 1", None)).assert_fails_with(&["`raudal backup create` is running"]);
    drop(backup);
    gate.open();
    assert!(backups.run("list", None).is_empty());
    assert_eq!(backups.create(&node).1 as usize, 5 * batch.len());

    let marker = fs::read_dir(backups.dir().join("backup-runs"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    let long_ago = SystemTime::now() - Duration::from_secs(3600);
    File::open(marker.path()).unwrap().set_modified(long_ago).unwrap();
    assert_eq!(backups.run("prune --keep 1", None)[0]["freed_bytes"], 0);
    assert!(backups.copy_of(&partition.topic, &node).read_all() == partition.read_all());
}

#[test]
fn a_full_backup_keeps_what_it_has_uploaded_when_it_takes_another_cut() {
    let (gate, node) = Gate::with_node(&[]);
    let [mut kept, mut deleted] = [(); 2].map(|()| node.new_partition(&[]));
    let batch = batch(&["a"]);
    kept.append(&batch);
    deleted.append(&batch);
    let backups = Backups::empty();
    let mut backup = gate.stop_at::<FetchRequest>(0, || backups.spawn("create --full", Some(&node)));
    node.run(&format!("topic delete {}", deleted.topic.name), "");
    gate.open();
    assert!(backup.wait().success() && backup.stderr().contains("a later cut"));
    let output = String::from_utf8(backup.stdout()).unwrap();
    assert!(
        output.contains(&format!("Uploaded {} B", batch.len())),
        "{output}"
    );
}

#[test]
fn of_two_clusters_whose_first_backups_overlap_only_one_gets_the_url() {
    let (gate, node) = Gate::with_node(&[]);
    node.new_partition(&[]).put(0, "k=a");
    let backups = Backups::empty();
    let mut slower = gate.stop_at::<FetchRequest>(0, || backups.spawn("create", Some(&node)));
    backups.create(&Node::start(1, &[]));
    gate.open();
    slower.assert_fails_with(&["holds the backups of cluster"]);
    (backups.spawn("create", Some(&node))).assert_fails_with(&["holds the backups of cluster"]);
}

#[test]
fn mistaken_urls_and_names_are_refused() {
    let node = Node::start(1, &[]);
    let backups = Backups::empty();
    backups
        .spawn("list", None)
        .assert_fails_with(&[backups.dir().to_str().unwrap()]);
    fs::create_dir(backups.dir()).unwrap();
    backups
        .spawn("restore", Some(&node))
        .assert_fails_with(&["has no backup"]);
    backups.create(&node);
    for (words, message) in [
        ("restore --backup ../x", "has no backup ../x"),
        ("restore --topic absent", "has no topic absent"),
        ("restore --topic a,b --as c", "a single --topic"),
    ] {
        backups.spawn(words, Some(&node)).assert_fails_with(&[message]);
    }
    backups
        .spawn("prune --keep 0", None)
        .assert_fails_with(&["--keep"]);
}
