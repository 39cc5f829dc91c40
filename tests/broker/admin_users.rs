//! AlterUserScramCredentials and DescribeUserScramCredentials.

use bytes::Bytes;
use raudal::protocol::wire::*;

use crate::support::*;

fn upsertion(name: &str, mechanism: i8, iterations: i32) -> CredentialUpsertion {
    let salted_password = Secret(vec![b'S'; 32 * mechanism as usize]);
    CredentialUpsertion {
        name: name.into(),
        mechanism,
        iterations,
        salt: Bytes::from(vec![1; 16]),
        salted_password,
    }
}

fn alter(
    connection: &mut Connection,
    deleted: &[(&str, i8)],
    upsertions: &[CredentialUpsertion],
) -> Vec<ErrorCode> {
    let deletions = deleted.iter().map(|&(name, mechanism)| CredentialDeletion {
        name: name.into(),
        mechanism,
    });
    let request = AlterUserScramCredentialsRequest {
        deletions: deletions.collect(),
        upsertions: upsertions.into(),
    };
    connection
        .call(&request)
        .results
        .iter()
        .map(|result| result.error_code)
        .collect()
}

fn describe(connection: &mut Connection, names: Option<&[&str]>) -> Vec<String> {
    let users = names.map(|names| names.iter().map(|&name| UserName { name: name.into() }).collect());
    let line = |user: DescribedUser| {
        let infos = user
            .credential_infos
            .iter()
            .map(|info| format!(" {}x{}", info.mechanism, info.iterations));
        format!("{} {}{}", user.user, user.error_code, String::from_iter(infos))
    };
    connection
        .call(&DescribeUserScramCredentialsRequest { users })
        .results
        .into_iter()
        .map(line)
        .collect()
}

#[test]
fn credentials_are_set_replaced_described_and_deleted() {
    let node = Node::start(2, &[]);
    let first = &mut node.connect();
    let second = &mut node.connect_to(node.brokers[1].0);
    let users = [
        upsertion("ann", 1, 4096),
        upsertion("bob", 2, 16384),
        upsertion("ann", 2, 5000),
    ];
    assert_eq!(alter(first, &[], &users), [ErrorCode::NONE; 2]);
    for everyone in [None, Some(&[][..])] {
        assert_eq!(
            describe(second, everyone),
            ["ann NONE 1x4096 2x5000", "bob NONE 2x16384"]
        );
    }
    assert_eq!(
        describe(second, Some(&["bob", "eve", "ann", "ann"])),
        [
            "bob NONE 2x16384",
            "eve RESOURCE_NOT_FOUND",
            "ann DUPLICATE_RESOURCE"
        ]
    );
    let log = std::fs::read(node.dir().join("metadata/log")).unwrap();
    assert!(log.windows(3).any(|bytes| bytes == b"bob"));
    assert!(
        !log.windows(32).any(|bytes| bytes == [b'S'; 32]),
        "a salted password would let its reader log in"
    );

    assert_eq!(
        alter(second, &[("ann", 1), ("bob", 2)], &[upsertion("ann", 2, 6000)]),
        [ErrorCode::NONE; 2]
    );
    assert_eq!(describe(first, None), ["ann NONE 2x6000"]);
}

#[test]
fn one_bad_change_leaves_its_user_as_it_was() {
    let node = Node::start(1, &[]);
    let connection = &mut node.connect();
    let good = upsertion("ann", 1, 8192);
    alter(connection, &[], &[upsertion("ann", 1, 4096)]);
    let sha512 = upsertion("ann", 2, 4096);
    for (bad, expected) in [
        (upsertion("ann", 2, 4095), ErrorCode::UNACCEPTABLE_CREDENTIAL),
        (upsertion("ann", 2, 16385), ErrorCode::UNACCEPTABLE_CREDENTIAL),
        (upsertion("ann", 2, -1), ErrorCode::UNACCEPTABLE_CREDENTIAL),
        (
            CredentialUpsertion {
                salt: Bytes::from(vec![]),
                ..sha512.clone()
            },
            ErrorCode::UNACCEPTABLE_CREDENTIAL,
        ),
        (
            CredentialUpsertion {
                salted_password: Secret(vec![1]),
                ..sha512
            },
            ErrorCode::UNACCEPTABLE_CREDENTIAL,
        ),
        (upsertion("ann", 3, 4096), ErrorCode::UNSUPPORTED_SASL_MECHANISM),
        (upsertion("ann", 1, 4096), ErrorCode::DUPLICATE_RESOURCE),
    ] {
        assert_eq!(
            alter(connection, &[], &[good.clone(), bad.clone()]),
            [expected],
            "{bad:?}"
        );
    }
    assert_eq!(
        alter(connection, &[("ann", 1)], &[good]),
        [ErrorCode::DUPLICATE_RESOURCE]
    );
    assert_eq!(
        alter(connection, &[("ann", 1), ("ann", 2)], &[]),
        [ErrorCode::RESOURCE_NOT_FOUND]
    );
    let badly_named = ["", "a\0b", &"x".repeat(256)].map(|name| upsertion(name, 1, 4096));
    assert_eq!(
        alter(connection, &[], &badly_named),
        [ErrorCode::UNACCEPTABLE_CREDENTIAL; 3]
    );
    assert_eq!(describe(connection, None), ["ann NONE 1x4096"]);
}
