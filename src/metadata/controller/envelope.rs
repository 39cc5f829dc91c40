//! An operation as bytes, which is how it travels to the controller from any shard of any node.

use super::*;
use crate::protocol::wire::*;

structs! {
    Envelope { kind: u8, body: Bytes }
}

/// An operation's number and the version of its fields, both of which nodes of other releases rely on.
pub trait Posted: Operation {
    const KIND: u8;
    const VERSION: i16;

    fn envelope(&self) -> Envelope {
        Envelope { kind: Self::KIND, body: encode(self, Self::VERSION) }
    }

    fn read_reply(bytes: &Bytes) -> Result<Self::Reply, DecodeError> {
        Reader::new(&bytes.0, Self::VERSION, true).bulk().value()
    }
}

fn encode(value: &impl Wire, version: i16) -> Bytes {
    let mut bytes = Vec::new();
    value.write(&mut Writer::new(&mut bytes, &mut Vec::new(), version, true));
    Bytes(bytes)
}

/// An operation may hold as much as a client's request. Only a shard's report is about all its partitions.
fn decode<O: Posted>(bytes: &Bytes) -> Result<O, DecodeError> {
    let from = Reader::new(&bytes.0, O::VERSION, true);
    if O::KIND == ReportReplicas::KIND { from.bulk() } else { from }.value()
}

macro_rules! operations {
    ($($kind:literal => $operation:ty, version $version:literal;)*) => {
        $(impl Posted for $operation {
            const KIND: u8 = $kind;
            const VERSION: i16 = $version;
        })*

        impl Envelope {
            /// Runs the operation inside, and gives its reply.
            pub fn decide(&self, proposal: &mut Proposal<'_>) -> Result<Bytes, DecodeError> {
                match self.kind {
                    $($kind => Ok(encode(&decode::<$operation>(&self.body)?.decide(proposal), $version)),)*
                    _ => Err(DecodeError::Unknown("kind of operation")),
                }
            }
        }
    };
}

operations! {
    0 => RegisterNode, version 0;
    1 => StopNode, version 0;
    2 => ReportReplicas, version 0;
    3 => ReserveProducerIds, version 0;
    4 => CreateInternalTopic, version 0;
    5 => CreateTopicsRequest, version 7;
    6 => DeleteTopicsRequest, version 6;
    7 => CreatePartitionsRequest, version 3;
    8 => AlterConfigsRequest, version 2;
    9 => IncrementalAlterConfigsRequest, version 1;
    10 => AlterPartitionReassignmentsRequest, version 1;
    11 => ElectLeadersRequest, version 2;
    12 => UnregisterBrokerRequest, version 0;
    13 => DescribeQuorumRequest, version 2;
    14 => CreateAclsRequest, version 3;
    15 => DeleteAclsRequest, version 3;
    16 => AlterClientQuotasRequest, version 1;
    17 => AlterUserScramCredentialsRequest, version 0;
}
