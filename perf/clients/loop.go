// Runs the closed loop in which clients commit offsets or transactions.
package main

import (
	"sync"
	"sync/atomic"
	"time"
)

type looper interface{ commitNext() error }

// measureCommits reports once after the warm-up, and again with the count of the measured window.
func measureCommits[T looper](loopers []T) {
	commitFor(loopers, *warmup)
	report(figures{})
	began := time.Now()
	commits := commitFor(loopers, *duration)
	report(figures{"commits": float64(commits), "duration_s": time.Since(began).Seconds()})
}

func commitFor[T looper](loopers []T, span time.Duration) int64 {
	var commits atomic.Int64
	end := time.Now().Add(span)
	together(loopers, func(one T) {
		for time.Now().Before(end) {
			check(one.commitNext())
			commits.Add(1)
		}
	})
	return commits.Load()
}

func together[T any](all []T, work func(T)) {
	var running sync.WaitGroup
	for _, one := range all {
		running.Go(func() { work(one) })
	}
	running.Wait()
}
