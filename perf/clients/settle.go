// Starts the members of a new group all at once, and times how long they take to share the topic evenly.
package main

import (
	"context"
	"crypto/rand"
	"log"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// ownership records which member holds each partition, as the members' own callbacks report it.
type ownership struct {
	sync.Mutex
	owners  map[int32]int
	held    []int
	settled chan time.Time
}

func settle() {
	group := "settle-" + rand.Text()
	admin := connect()
	defer admin.Close()
	// A broker's first group makes it create and load the offsets topic, which is no part of a rebalance.
	newCommitter(admin, group+"-first").socket.Close()
	state := &ownership{owners: map[int32]int{}, held: make([]int, *clients), settled: make(chan time.Time, 1)}
	members := make([]*kgo.Client, *clients)

	report(figures{})
	began := time.Now()
	for index := range members {
		members[index] = connect(state.memberOptions(group, index)...)
	}
	report(figures{"settle_s": (<-state.settled).Sub(began).Seconds()})

	checkProtocol(admin, group)
	var leaving sync.WaitGroup
	for _, member := range members {
		leaving.Go(member.Close)
	}
	leaving.Wait()
}

func (o *ownership) memberOptions(group string, member int) []kgo.Opt {
	on := func(change func(int, int32)) func(context.Context, *kgo.Client, map[string][]int32) {
		return func(_ context.Context, _ *kgo.Client, changed map[string][]int32) {
			o.Lock()
			defer o.Unlock()
			for _, partition := range changed[*topic] {
				change(member, partition)
			}
			if o.isEven() && len(o.settled) == 0 {
				o.settled <- time.Now()
			}
		}
	}
	options := []kgo.Opt{
		kgo.ConsumerGroup(group),
		kgo.ConsumeTopics(*topic),
		kgo.OnPartitionsAssigned(on(o.take)),
		kgo.OnPartitionsRevoked(on(o.release)),
		kgo.OnPartitionsLost(on(o.release)),
	}
	if *protocol == "consumer" {
		options = append(options, kgo.ServerSideBalancer())
	}
	return options
}

func (o *ownership) take(member int, partition int32) {
	if owner, taken := o.owners[partition]; !taken {
		o.owners[partition] = member
		o.held[member]++
	} else if owner != member {
		log.Fatalf("members %d and %d both own partition %d", owner, member, partition)
	}
}

func (o *ownership) release(member int, partition int32) {
	if owner, taken := o.owners[partition]; taken && owner == member {
		delete(o.owners, partition)
		o.held[member]--
	}
}

func (o *ownership) isEven() bool {
	for _, count := range o.held {
		if count*len(o.held) != *partitions {
			return false
		}
	}
	return true
}

// checkProtocol fails unless the group uses the requested protocol, because the client silently falls back to classic.
func checkProtocol(admin *kgo.Client, group string) {
	response := must(kmsg.NewPtrListGroupsRequest().RequestWith(ctx, admin))
	check(kerr.ErrorForCode(response.ErrorCode))
	for _, listed := range response.Groups {
		if listed.Group == group && strings.EqualFold(listed.GroupType, *protocol) {
			return
		}
	}
	log.Fatalf("the broker does not list %s as a %s group", group, *protocol)
}
