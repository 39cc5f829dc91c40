// A worker, as harness/workers.py describes it, with the franz-go client.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

func main() {
	name, bootstrap, group, topic := os.Args[1], os.Args[2], os.Args[3], os.Args[4]
	fmt.Println(name, "started")
	var failed sync.Map
	client, err := kgo.NewClient(
		kgo.ClientID(name),
		kgo.SeedBrokers(bootstrap),
		kgo.ShareGroup(group),
		kgo.ConsumeTopics(topic),
		kgo.ShareMaxRecords(20),
		kgo.ShareMaxRecordsStrict(),
		kgo.FetchMaxWait(100*time.Millisecond),
		kgo.ShareAckCallback(func(_ *kgo.Client, results kgo.ShareAckResults) {
			for _, result := range results {
				if result.Err != nil {
					failed.Store(result.Partition, true)
				}
			}
		}),
		kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil)),
	)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	running, stop := context.WithCancel(context.Background())
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop()
	}()
	for running.Err() == nil {
		fetches := client.PollFetches(running)
		if err := fetches.Err(); err != nil && running.Err() == nil {
			log.Fatal(err)
		}
		work(client, name, fetches.Records(), &failed)
	}
}

// work acknowledges the records of one poll, and waits for the broker's answers.
func work(client *kgo.Client, name string, records []*kgo.Record, failed *sync.Map) {
	partitions := map[int32]bool{}
	for _, record := range records {
		fmt.Println(name, "got", record.Partition, record.Offset, record.DeliveryCount())
		partitions[record.Partition] = true
	}
	for _, record := range records {
		status := verdict(record)
		fmt.Println(name, "sends", record.Partition, record.Offset, status)
		record.Ack(status)
	}
	if err := client.FlushAcks(context.Background()); err != nil {
		log.Fatal(err)
	}
	for partition := range partitions {
		outcome := "answered"
		if _, hasFailed := failed.LoadAndDelete(partition); hasFailed {
			outcome = "failed"
		}
		fmt.Println(name, outcome, partition)
	}
}

// verdict follows the function of this name in harness/deliveries.py.
func verdict(record *kgo.Record) kgo.AckStatus {
	switch {
	case record.Offset%100 == 7:
		return kgo.AckReject
	case record.Offset%100 == 11, record.Offset%10 == 3 && record.DeliveryCount() == 1:
		return kgo.AckRelease
	default:
		return kgo.AckAccept
	}
}
