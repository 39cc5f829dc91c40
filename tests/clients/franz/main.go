// Runs the commands of harness/programs.py with the franz-go client.
package main

import (
	"bufio"
	"context"
	"encoding/hex"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const deadline = time.Minute

var codecs = map[string]kgo.CompressionCodec{
	"none":   kgo.NoCompression(),
	"gzip":   kgo.GzipCompression(),
	"snappy": kgo.SnappyCompression(),
	"lz4":    kgo.Lz4Compression(),
	"zstd":   kgo.ZstdCompression(),
}

type target struct {
	bootstrap string
	topic     string
}

func main() {
	input := bufio.NewScanner(os.Stdin)
	for input.Scan() {
		words := strings.Split(input.Text(), " ")
		t := target{bootstrap: words[1], topic: words[2]}
		ctx, cancel := context.WithTimeout(context.Background(), deadline)
		switch words[0] {
		case "create":
			t.create(ctx, int32(number(words[3])))
		case "produce":
			t.produce(ctx, codecs[words[3]], readRecords(input, number(words[4])))
		case "consume":
			t.consume(ctx, int32(number(words[3])), int(number(words[4])))
		case "lookup":
			t.lookUp(ctx, int32(number(words[3])), number(words[4]))
		default:
			log.Fatalf("unknown command: %s", words[0])
		}
		cancel()
		fmt.Println("done")
	}
	check(input.Err())
}

func (t target) connect(options ...kgo.Opt) *kgo.Client {
	logger := kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil)
	return must(kgo.NewClient(append(options, kgo.SeedBrokers(t.bootstrap), kgo.WithLogger(logger))...))
}

func (t target) create(ctx context.Context, partitions int32) {
	client := t.connect()
	defer client.Close()
	request := kmsg.NewPtrCreateTopicsRequest()
	request.Topics = []kmsg.CreateTopicsRequestTopic{{Topic: t.topic, NumPartitions: partitions, ReplicationFactor: -1}}
	check(kerr.ErrorForCode(must(request.RequestWith(ctx, client)).Topics[0].ErrorCode))
}

func (t target) produce(ctx context.Context, codec kgo.CompressionCodec, records []*kgo.Record) {
	client := t.connect(kgo.DefaultProduceTopic(t.topic), kgo.ProducerBatchCompression(codec))
	defer client.Close()
	check(client.ProduceSync(ctx, records...).FirstErr())
}

func (t target) consume(ctx context.Context, partitions int32, count int) {
	starts := map[int32]kgo.Offset{}
	for partition := range partitions {
		starts[partition] = kgo.NewOffset().At(0)
	}
	client := t.connect(kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{t.topic: starts}))
	defer client.Close()
	for read := 0; read < count; {
		fetches := client.PollFetches(ctx)
		check(fetches.Err())
		fetches.EachRecord(printRecord)
		read += fetches.NumRecords()
	}
}

func (t target) lookUp(ctx context.Context, partitions int32, timestampMs int64) {
	client := t.connect()
	defer client.Close()
	queries := kmsg.ListOffsetsRequestTopic{Topic: t.topic}
	for partition := range partitions {
		query := kmsg.NewListOffsetsRequestTopicPartition()
		query.Partition, query.Timestamp = partition, timestampMs
		queries.Partitions = append(queries.Partitions, query)
	}
	request := kmsg.NewPtrListOffsetsRequest()
	request.Topics = []kmsg.ListOffsetsRequestTopic{queries}
	for _, topic := range must(request.RequestWith(ctx, client)).Topics {
		for _, answer := range topic.Partitions {
			check(kerr.ErrorForCode(answer.ErrorCode))
			fmt.Println(answer.Partition, answer.Offset)
		}
	}
}

func readRecords(input *bufio.Scanner, count int64) []*kgo.Record {
	records := make([]*kgo.Record, count)
	for i := range records {
		if !input.Scan() {
			log.Fatalf("record %d is missing: %v", i, input.Err())
		}
		words := strings.Split(input.Text(), " ")
		record := &kgo.Record{Timestamp: time.UnixMilli(number(words[0])), Key: fromHex(words[1]), Value: fromHex(words[2])}
		for rest := words[3:]; len(rest) > 0; rest = rest[2:] {
			record.Headers = append(record.Headers, kgo.RecordHeader{Key: rest[0], Value: fromHex(rest[1])})
		}
		records[i] = record
	}
	return records
}

func printRecord(record *kgo.Record) {
	words := []any{record.Partition, record.Offset, record.Timestamp.UnixMilli(), toHex(record.Key), toHex(record.Value)}
	for _, header := range record.Headers {
		words = append(words, header.Key, toHex(header.Value))
	}
	fmt.Println(words...)
}

func fromHex(word string) []byte {
	if word == "-" {
		return nil
	}
	return must(hex.DecodeString(word))
}

func toHex(data []byte) string {
	if data == nil {
		return "-"
	}
	return hex.EncodeToString(data)
}

func number(word string) int64 {
	return must(strconv.ParseInt(word, 10, 64))
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}
