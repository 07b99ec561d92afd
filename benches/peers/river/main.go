// River, with one job for each row.
package main

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net/http"
	"os"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"
)

const enqueue = `WITH moved AS (DELETE FROM send_request RETURNING *)
	INSERT INTO river_job (kind, args, max_attempts) SELECT 'send', to_jsonb(moved), 25 FROM moved ORDER BY id`

type row struct {
	ID        int64   `json:"id"`
	Phone     *string `json:"phone"`
	Template  *string `json:"template"`
	Msg       *string `json:"msg"`
	CreatedAt *string `json:"created_at"`
}

func (row) Kind() string { return "send" }

type sender struct {
	river.WorkerDefaults[row]
	client *http.Client
	url    string
}

func newSender(concurrency int) *sender {
	transport := &http.Transport{
		MaxConnsPerHost:     concurrency,
		MaxIdleConnsPerHost: concurrency,
		DisableCompression:  true,
	}
	if file := os.Getenv("CA_FILE"); file != "" {
		roots := x509.NewCertPool()
		if !roots.AppendCertsFromPEM(must(os.ReadFile(file))) {
			log.Fatalf("no certificate in %s", file)
		}
		transport.TLSClientConfig = &tls.Config{RootCAs: roots}
	}
	return &sender{client: &http.Client{Transport: transport}, url: os.Getenv("GATEWAY_URL")}
}

func (s *sender) Work(ctx context.Context, job *river.Job[row]) error {
	body := bytes.NewReader(must(json.Marshal(job.Args)))
	request := must(http.NewRequestWithContext(ctx, http.MethodPost, s.url, body))
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("Idempotency-Key", strconv.FormatInt(job.ID, 10))
	response, err := s.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode/100 != 2 {
		return fmt.Errorf("the gateway answered %s: %s", response.Status, reply)
	}
	return err
}

func load(ctx context.Context, pool *pgxpool.Pool) int {
	must(pool.Exec(ctx, "TRUNCATE river_job"))
	jobs := must(pool.Exec(ctx, enqueue)).RowsAffected()
	// Leaves no vacuum or checkpoint to fall into the timed run.
	must(pool.Exec(ctx, "VACUUM ANALYZE"))
	must(pool.Exec(ctx, "CHECKPOINT"))
	return int(jobs)
}

func run(ctx context.Context, pool *pgxpool.Pool, config *river.Config, jobs int) {
	client := must(river.NewClient(riverpgxv5.New(pool), config))
	// An event follows its job's commit. River drops those that do not fit the channel.
	events, unsubscribe := client.SubscribeConfig(&river.SubscribeConfig{
		ChanSize: jobs,
		Kinds:    []river.EventKind{river.EventKindJobCompleted, river.EventKindJobFailed},
	})
	defer unsubscribe()
	check(client.Start(ctx))
	for range jobs {
		// A retry's back-off would spoil the measurement.
		if event := <-events; event.Kind == river.EventKindJobFailed {
			log.Fatalf("job %d failed: %v", event.Job.ID, event.Job.Errors)
		}
	}
	fmt.Println("done")
	check(client.Stop(ctx))
}

func main() {
	ctx := context.Background()
	concurrency := must(strconv.Atoi(os.Getenv("CONCURRENCY")))
	pool := must(pgxpool.New(ctx, os.Getenv("DATABASE_URL")))
	logger := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError}))
	migrator := must(rivermigrate.New(riverpgxv5.New(pool), &rivermigrate.Config{Logger: logger}))
	must(migrator.Migrate(ctx, rivermigrate.DirectionUp, nil))

	workers := river.NewWorkers()
	river.AddWorker(workers, newSender(concurrency))
	config := &river.Config{
		FetchCooldown:     river.FetchCooldownMin,
		FetchPollInterval: 20 * time.Millisecond,
		Logger:            logger,
		Queues:            map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: concurrency}},
		Workers:           workers,
	}

	fmt.Println("ready")
	jobs := 0
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		switch command := lines.Text(); command {
		case "load":
			jobs = load(ctx, pool)
			fmt.Println("loaded")
		case "run":
			run(ctx, pool, config, jobs)
			jobs = 0
		default:
			log.Fatalf("unknown command: %s", command)
		}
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
