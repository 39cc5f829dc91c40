// Commits offsets in a closed loop, from groups that each have a connection of their own.
package main

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"net"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	commitVersion = 9
	// The response header holds a correlation id and an empty list of tagged fields.
	replyHeaderBytes = 5
)

// A committer sends commits over a plain socket, because a full client would use more CPU for each than the broker.
type committer struct {
	request   *kmsg.OffsetCommitRequest
	offset    *int64
	socket    net.Conn
	replies   *bufio.Reader
	formatter *kmsg.RequestFormatter
	buffer    []byte
}

func commit() {
	client := connect()
	defer client.Close()
	committers := make([]*committer, *clients)
	for index := range committers {
		committers[index] = newCommitter(client, fmt.Sprintf("%s-%d", *topic, index))
	}
	measureCommits(committers)
	for _, one := range committers {
		one.readBack(client)
	}
}

func newCommitter(client *kgo.Client, group string) *committer {
	request := kmsg.NewPtrOffsetCommitRequest()
	request.Version, request.Group = commitVersion, group
	offsets := []kmsg.OffsetCommitRequestTopicPartition{kmsg.NewOffsetCommitRequestTopicPartition()}
	request.Topics = []kmsg.OffsetCommitRequestTopic{{Topic: *topic, Partitions: offsets}}
	socket := must(net.Dial("tcp", coordinator(client, group)))
	one := &committer{
		request:   request,
		offset:    &offsets[0].Offset,
		socket:    socket,
		replies:   bufio.NewReader(socket),
		formatter: kmsg.NewRequestFormatter(kmsg.FormatterClientID("perf")),
	}
	eventually(one.commitNext)
	return one
}

func coordinator(client *kgo.Client, group string) (address string) {
	eventually(func() error {
		request := kmsg.NewPtrFindCoordinatorRequest()
		request.CoordinatorKey = group
		found, err := request.RequestWith(ctx, client)
		if err != nil {
			return err
		}
		address = fmt.Sprintf("127.0.0.1:%d", found.Port)
		return kerr.ErrorForCode(found.ErrorCode)
	})
	return address
}

func (c *committer) commitNext() error {
	*c.offset++
	correlation := int32(*c.offset)
	c.buffer = c.formatter.AppendRequest(c.buffer[:0], c.request, correlation)
	must(c.socket.Write(c.buffer))
	must(io.ReadFull(c.replies, c.buffer[:4]))
	reply := make([]byte, binary.BigEndian.Uint32(c.buffer))
	must(io.ReadFull(c.replies, reply))
	response := kmsg.OffsetCommitResponse{Version: commitVersion}
	check(response.ReadFrom(reply[replyHeaderBytes:]))
	if int32(binary.BigEndian.Uint32(reply)) != correlation || len(response.Topics) != 1 ||
		response.Topics[0].Topic != *topic || len(response.Topics[0].Partitions) != 1 {
		log.Fatalf("the reply to commit %d is for another: %x", *c.offset, reply)
	}
	return kerr.ErrorForCode(response.Topics[0].Partitions[0].ErrorCode)
}

func (c *committer) readBack(client *kgo.Client) {
	request := kmsg.NewPtrOffsetFetchRequest()
	request.Group = c.request.Group
	request.Topics = []kmsg.OffsetFetchRequestTopic{{Topic: *topic, Partitions: []int32{0}}}
	response := must(request.RequestWith(ctx, client))
	check(kerr.ErrorForCode(response.ErrorCode))
	if stored := response.Topics[0].Partitions[0].Offset; stored != *c.offset {
		log.Fatalf("group %s committed %d, but reads back %d", request.Group, *c.offset, stored)
	}
}
