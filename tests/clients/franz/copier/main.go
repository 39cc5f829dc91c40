// A copier, as test_copiers.py describes it, with the franz-go client.
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

var (
	brokers = flag.String("broker-list", "", "addresses, separated by commas")
	input   = flag.String("input-topic", "", "the topic to read")
	output  = flag.String("output-topic", "", "the topic to write")
	group   = flag.String("consumer-group", "", "the group that keeps the position")
	id      = flag.String("transactional-id", "", "also the group instance id")
	size    = flag.Int("transaction-size", 0, "records in a transaction")
	timeout = flag.Int("transaction-timeout", 0, "in milliseconds")
)

func main() {
	flag.Parse()
	ctx := context.Background()
	session, err := kgo.NewGroupTransactSession(
		kgo.SeedBrokers(strings.Split(*brokers, ",")...),
		kgo.TransactionalID(*id),
		kgo.TransactionTimeout(time.Duration(*timeout)*time.Millisecond),
		kgo.DefaultProduceTopic(*output),
		kgo.ConsumerGroup(*group),
		// A static member takes a killed copier's place without waiting for its session to expire.
		kgo.InstanceID(*id),
		kgo.ConsumeTopics(*input),
		kgo.FetchIsolationLevel(kgo.ReadCommitted()),
		kgo.FetchMaxWait(10*time.Millisecond),
		kgo.MetadataMinAge(100*time.Millisecond),
	)
	check(err)
	// Getting the producer id aborts any transaction that a killed copier left open.
	_, _, err = session.Client().ProducerID(ctx)
	check(err)

	for {
		fetches := session.PollRecords(ctx, *size)
		check(fetches.Err())
		check(session.Begin())
		var copies []*kgo.Record
		for _, record := range fetches.Records() {
			copies = append(copies, kgo.KeySliceRecord(record.Key, record.Value))
		}
		failure := session.ProduceSync(ctx, copies...).FirstErr()
		if failure != nil {
			log.Print(failure)
		}
		_, err := session.End(ctx, kgo.TransactionEndTry(failure == nil && rand.IntN(3) > 0))
		// The client gives up on a commit whose coordinator has just died. Starting afresh fences that transaction.
		var unreachable *net.OpError
		if errors.As(err, &unreachable) {
			log.Print(err)
			err = syscall.Exec("/proc/self/exe", os.Args, os.Environ())
		}
		check(err)
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
