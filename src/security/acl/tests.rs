//! Tests of the decisions that ACLs give, by example and by comparison with a plain scan of every ACL.

use super::Operation::*;
use super::PatternType::{Literal, Prefixed};
use super::Permission::{Allow, Deny};
use super::ResourceType::{Group, Topic};
use super::*;

fn acl(permission: Permission, operation: Operation, pattern_type: PatternType, name: &str) -> Acl {
    let name = name.into();
    let principal = "User:alice".into();
    let host = WILDCARD.into();
    Acl {
        resource_type: Topic,
        pattern_type,
        name,
        principal,
        host,
        operation,
        permission,
    }
}

fn acls(list: &[Acl]) -> Acls {
    let mut acls = Acls::default();
    list.iter().for_each(|acl| acls.insert(acl));
    acls
}

fn alice() -> Requester<'static> {
    Requester {
        principal: "User:alice",
        address: [10, 1, 2, 3].into(),
    }
}

#[test]
fn a_denial_wins_and_a_resource_with_acls_is_closed_to_everyone_else() {
    let acls = acls(&[
        acl(Allow, All, Prefixed, "pay"),
        acl(Deny, Write, Literal, "payroll"),
    ]);
    assert_eq!(
        acls.decide(alice(), Write, Topic, "payments"),
        AclDecision::Allowed
    );
    assert_eq!(acls.decide(alice(), Write, Topic, "payroll"), AclDecision::Denied);
    assert_eq!(
        acls.decide(alice(), Describe, Topic, "payroll"),
        AclDecision::Allowed
    );
    assert_eq!(
        acls.decide(
            Requester {
                principal: "User:bob",
                ..alice()
            },
            Read,
            Topic,
            "pay"
        ),
        AclDecision::Denied
    );
    assert_eq!(
        acls.decide(alice(), Write, Topic, "pa"),
        AclDecision::NoAclForResource
    );
    assert_eq!(
        acls.decide(alice(), Read, Group, "payments"),
        AclDecision::NoAclForResource
    );
}

#[test]
fn using_a_resource_implies_describing_it_and_nothing_else() {
    for &granted in Operation::ALL.iter().filter(|&&operation| operation != All) {
        let acls = acls(&[acl(Allow, granted, Literal, "t")]);
        let implied: Vec<Operation> = (Operation::ALL.iter().copied())
            .filter(|&asked| {
                asked != granted && acls.decide(alice(), asked, Topic, "t") == AclDecision::Allowed
            })
            .collect();
        let expected = match granted {
            Read | Write | Delete | Alter => vec![Describe],
            AlterConfigs => vec![DescribeConfigs],
            _ => vec![],
        };
        assert_eq!(implied, expected, "{granted}");
    }
}

#[test]
fn a_host_is_an_address_in_any_spelling_or_a_range() {
    for (host, address, applies) in [
        ("10.1.2.3", "10.1.2.3", true),
        ("10.1.2.3", "10.1.2.4", false),
        ("10.1.2.3", "::ffff:10.1.2.3", true),
        ("::ffff:10.1.2.0/120", "10.1.2.3", true),
        ("0:0:0:0:0:0:0:1", "::1", true),
        ("[::1]", "::1", true),
        ("::1", "127.0.0.1", false),
        ("10.1.2.0/25", "10.1.2.127", true),
        ("10.1.2.0/25", "10.1.2.128", false),
        ("0.0.0.0/0", "10.1.2.3", true),
        ("0.0.0.0/0", "::1", false),
        ("2001:DB8::/32", "2001:db8:ffff::1", true),
        ("2001:db8::/32", "2001:db9::1", false),
        ("10.1.2.3/33", "10.1.2.3", false),
        ("localhost", "127.0.0.1", false),
    ] {
        let acls = acls(&[Acl {
            host: host.into(),
            ..acl(Allow, Read, Literal, "t")
        }]);
        let requester = Requester {
            address: address.parse().unwrap(),
            ..alice()
        };
        assert_eq!(
            acls.decide(requester, Read, Topic, "t") == AclDecision::Allowed,
            applies,
            "{host} {address}"
        );
    }
}

#[test]
fn some_resource_is_allowed_unless_a_denial_hides_the_whole_grant() {
    for (allowed, denied, expected) in [
        ((Literal, "ab"), (Literal, "a"), true),
        ((Literal, "ab"), (Literal, "ab"), false),
        ((Literal, "ab"), (Prefixed, "a"), false),
        ((Prefixed, "ab"), (Literal, "ab"), true),
        ((Prefixed, "ab"), (Prefixed, "abc"), true),
        ((Prefixed, "ab"), (Prefixed, "ab"), false),
        ((Prefixed, "ab"), (Literal, "*"), false),
        ((Literal, "*"), (Prefixed, "*"), true),
    ] {
        let acls = acls(&[
            acl(Allow, Write, allowed.0, allowed.1),
            acl(Deny, All, denied.0, denied.1),
        ]);
        assert_eq!(
            acls.allows_some(alice(), Write, Topic),
            expected,
            "{allowed:?} {denied:?}"
        );
        assert!(!acls.allows_some(alice(), Read, Topic));
    }
}

#[test]
fn the_index_decides_as_a_scan_of_every_acl_does() {
    fn name(random: &mut fastrand::Rng) -> String {
        (0..random.usize(1..5))
            .map(|_| random.choice(['a', 'b', 'ñ', 'ò', '*']).unwrap())
            .collect()
    }
    for seed in 0..100 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let mut list: Vec<Acl> = (0..random.usize(..60))
            .map(|_| Acl {
                resource_type: random.choice([Topic, Group]).unwrap(),
                pattern_type: random.choice([Literal, Prefixed]).unwrap(),
                name: name(random),
                principal: random
                    .choice(["User:al", "User:alice", "User:bob", "User:*"])
                    .unwrap()
                    .into(),
                host: random.choice(["*", "10.1.2.3", "10.1.2.4"]).unwrap().into(),
                operation: random.choice([All, Read, Write]).unwrap(),
                permission: random.choice([Allow, Allow, Deny]).unwrap(),
            })
            .collect();
        let mut index = acls(&list);
        for gone in list.split_off(list.len() * 3 / 4) {
            index.remove(&gone);
            list.retain(|acl| *acl != gone);
        }
        assert_eq!(index, acls(&list), "seed {seed}");
        for _ in 0..100 {
            let name = name(random);
            let covering = list
                .iter()
                .filter(|acl| match (acl.resource_type, acl.pattern_type) {
                    (Topic, Literal) => acl.name == name || acl.name == "*",
                    (Topic, Prefixed) => name.starts_with(&acl.name),
                    _ => false,
                });
            let applying = covering.clone().filter(|acl| {
                ["User:alice", "User:*"].contains(&&*acl.principal)
                    && acl.host != "10.1.2.4"
                    && acl.operation != Write
            });
            let expected = match (covering.count(), applying.map(|acl| acl.permission).min()) {
                (0, _) => AclDecision::NoAclForResource,
                (_, Some(Allow)) => AclDecision::Allowed,
                _ => AclDecision::Denied,
            };
            assert_eq!(
                index.decide(alice(), Read, Topic, &name),
                expected,
                "seed {seed}, {name}"
            );
        }
    }
}
