// Runs one workload against a broker on loopback. It pauses at each report, so that the harness can read the broker's CPU time.
package main

import (
	"bufio"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

const (
	longestRun = 3 * time.Minute
	retryPause = 100 * time.Millisecond
)

var (
	port       = flag.Int("port", 0, "of any broker")
	topic      = flag.String("topic", "", "the topic to use")
	partitions = flag.Int("partitions", 1, "of the topic")
	clients    = flag.Int("clients", 1, "groups or producers that commit, or members that settle")
	protocol   = flag.String("protocol", "classic", "of the group that settles: classic or consumer")
	warmup     = flag.Duration("warmup", 0, "of load before the measurement")
	duration   = flag.Duration("duration", 0, "of the measurement")

	killController = flag.Bool("kill-controller", false, "the leader that fails over is also the controller")

	workloads = map[string]func(){
		"commit":   commit,
		"create":   create,
		"crowded":  crowded,
		"failover": failover,
		"in-sync":  inSync,
		"settle":   settle,
		"transact": transact,
	}
	ctx     = context.Background()
	harness = bufio.NewReader(os.Stdin)
)

type figures map[string]float64

func main() {
	log.SetFlags(0)
	flag.Parse()
	workload := workloads[flag.Arg(0)]
	if workload == nil {
		log.Fatalf("no workload is called %q", flag.Arg(0))
	}
	time.AfterFunc(longestRun, func() { log.Fatalf("not done after %v", longestRun) })
	workload()
}

// report prints a line, and waits until the harness has acted on it.
func report(values figures) {
	check(json.NewEncoder(os.Stdout).Encode(values))
	must(harness.ReadString('\n'))
}

func connect(options ...kgo.Opt) *kgo.Client {
	return must(kgo.NewClient(append(options, kgo.SeedBrokers(fmt.Sprintf("127.0.0.1:%d", *port)))...))
}

// eventually repeats a step of the set-up, which may fail while a broker is still creating or loading something.
func eventually(step func() error) {
	deadline := time.Now().Add(longestRun / 2)
	for err := step(); err != nil; err = step() {
		if time.Now().After(deadline) {
			log.Fatal(err)
		}
		time.Sleep(retryPause)
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
