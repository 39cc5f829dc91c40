// Polls what every view needs: this node's counters, which also show whether it answers, and the cluster's state.

import { poll } from "./poll.js";

class Feed extends EventTarget {
  /** The latest answer, which is null before the first. */
  answer = null;
  answeredAt = null;
  /** The reason why `answer` is out of date, or null if it is not. */
  failure = null;

  constructor(options) {
    super();
    const change = (fields) => Object.assign(this, fields).dispatchEvent(new Event("change"));
    poll({
      ...options,
      onAnswer: (answer) => change({ answer, answeredAt: new Date(), failure: null }),
      onFailure: (failure) => change({ failure }),
    });
  }

  /** Calls `listener` after each answer and each failure, until `signal` aborts. */
  onChange(listener, signal) {
    this.addEventListener("change", listener, { signal });
  }
}

// The node waits up to two seconds for a shard, and as long again for other nodes.
export const nodeFeed = new Feed({ path: "dashboard/live", pauseMs: 1000, overdueMs: 3000 });
export const clusterFeed = new Feed({ path: "dashboard/cluster", pauseMs: 2000, overdueMs: 8000 });
