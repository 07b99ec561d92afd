package pitcher;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.file.Path;
import java.time.LocalDate;
import java.time.LocalDateTime;
import java.time.LocalTime;
import java.util.ArrayList;
import java.util.Collections;
import java.util.Date;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.FutureTask;
import java.util.concurrent.Phaser;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.Parameter;
import org.junit.jupiter.params.ParameterizedClass;
import org.junit.jupiter.params.provider.EnumSource;
import org.springframework.batch.core.job.DefaultJobKeyGenerator;
import org.springframework.batch.core.job.JobExecution;
import org.springframework.batch.core.job.parameters.JobParameter;
import org.springframework.batch.core.job.parameters.JobParameters;
import org.springframework.batch.core.job.parameters.JobParametersBuilder;
import org.springframework.batch.core.launch.JobInstanceAlreadyCompleteException;
import org.springframework.batch.core.repository.dao.DefaultExecutionContextSerializer;
import org.springframework.batch.core.step.StepExecution;
import org.springframework.batch.infrastructure.item.database.support.DefaultDataFieldMaxValueIncrementerFactory;
import tools.jackson.databind.JsonNode;

/** Spring Batch and pitcher as two clients of the same tables. */
@ParameterizedClass
@EnumSource(Database.Server.class)
@Timeout(120)
class SharedTablesTest {
    private static final String COMPLETED = "COMPLETED: export COMPLETED, upload COMPLETED";
    private static final String FAILED = "FAILED: export COMPLETED, upload FAILED";
    private static final String RESTARTED = "COMPLETED: upload COMPLETED";
    private static final String STARTED = "STARTED: export STARTED";
    private static final String CYCLE =
            "COMPLETED: read COMPLETED, dispatch COMPLETED, delete COMPLETED, complete COMPLETED";

    /** Every type, with the values and names that Java prints or sorts in a way of its own. */
    private static final Map<String, JobParameter<?>> PARAMETERS = Map.ofEntries(
            parameter("지역=서울, 중구,string", "서울, 중구"),
            parameter("메모=다시 보냄,string,false", "다시 보냄"),
            parameter("📨=sorts before the next in UTF-16 only", "sorts before the next in UTF-16 only"),
            parameter("Ａ=", ""),
            parameter("Z=9007199254740993,long", 9007199254740993L),
            parameter("attempt=2,long,false", 2L),
            parameter("int=-007,int", -7),
            parameter("whole=1,double", 1.0),
            parameter("small=0.0001,double", 0.0001),
            parameter("large=12345678.9,double", 12345678.9),
            parameter("flag=TRUE,boolean", true),
            parameter("day=2025-01-15,java.time.LocalDate", LocalDate.of(2025, 1, 15)),
            parameter("minute=09:30,time", LocalTime.of(9, 30)),
            parameter("micros=09:30:00.0001,time", LocalTime.of(9, 30, 0, 100_000)),
            parameter("midnight=2025-01-15T00:00:00,datetime", LocalDateTime.of(2025, 1, 15, 0, 0)),
            parameter("at=2025-01-15T09:30:00.12,datetime", LocalDateTime.of(2025, 1, 15, 9, 30, 0, 120_000_000)));
    private static final String[] ALL_ARGUMENTS = PARAMETERS.keySet().toArray(String[]::new);
    private static final JobParameters ALL_PARAMETERS = new JobParameters(Set.copyOf(PARAMETERS.values()));

    @Parameter
    Database.Server server;

    private Database database;
    private Pitcher pitcher;
    private Spring spring;

    @BeforeEach
    void start(@TempDir Path folder) throws Exception {
        database = new Database(server);
        pitcher = new Pitcher(database, folder);
        spring = new Spring(database);
    }

    @AfterEach
    void stop() {
        Stream.ofNullable(pitcher).forEach(Pitcher::close);
        Stream.ofNullable(database).forEach(Database::close);
    }

    @Test
    void springReadsARelayCycle() throws Exception {
        pitcher.enqueue("안녕하세요", "wrong", "hello");
        var before = LocalDateTime.now();
        pitcher.run(0, "run-job pitch");

        assertEquals(List.of(CYCLE), spring.history("pitch"));
        var cycle = spring.executions("pitch").get(0);
        assertEquals(cycle.getJobInstance().getId(), cycle.getJobParameters().getLong("cycle"));
        assertEquals(cycle.getJobInstance(), spring.repository.getJobInstance("pitch", cycle.getJobParameters()));
        assertEquals("COMPLETED", cycle.getExitStatus().getExitCode());
        assertFalse(cycle.getExecutionContext().getString("node").isEmpty());
        var times = List.of(before, cycle.getStartTime(), cycle.getEndTime(), LocalDateTime.now());
        assertEquals(times.stream().sorted().toList(), times);

        var steps = Spring.steps(cycle);
        assertEquals(
                List.of("3 read, 3 written, 0 skipped", "3 read, 2 written, 1 skipped",
                        "3 read, 3 written, 0 skipped", "3 read, 3 written, 0 skipped"),
                steps.stream().map(SharedTablesTest::counters).toList());
        assertEquals(Map.of("first_key", "1", "last_key", "3"), steps.get(0).getExecutionContext().toMap());
        assertEquals(Map.of("gateway", "main", "sent", 2, "rejected", 1), steps.get(1).getExecutionContext().toMap());
    }

    @Test
    void springReadsAFailedCycleAndItsRestart() throws Exception {
        pitcher.enqueue("hello");
        // A row that cannot be deleted fails the cycle at once, where an outage would take seconds.
        database.sql.execute("CREATE TABLE pin (id INT, FOREIGN KEY (id) REFERENCES outbox (id))");
        database.sql.execute("INSERT INTO pin VALUES (1)");
        pitcher.run(1, "run-job pitch");
        database.sql.execute("DELETE FROM pin");
        pitcher.run(0, "restart-failed");

        assertEquals(
                List.of("FAILED: read COMPLETED, dispatch COMPLETED, delete FAILED, complete COMPLETED",
                        "COMPLETED: delete COMPLETED, complete COMPLETED"),
                spring.history("pitch"));
        assertEquals(1, spring.repository.countJobInstances("pitch"));
        assertContains("foreign key", spring.executions("pitch").get(0).getExitStatus().getExitDescription());
    }

    @Test
    void springReadsAFailedJobOfStepsWithALongContext() throws Exception {
        // Escaped, these quotes overflow SHORT_CONTEXT.
        String output = "실패" + "\"".repeat(1500);
        pitcher.failNightly(output);

        assertEquals(List.of(FAILED), spring.history("nightly"));
        var execution = spring.executions("nightly").get(0);
        assertEquals(1, execution.getJobParameters().getLong("run.id"));
        assertEquals("FAILED", execution.getExitStatus().getExitCode());
        assertContains("upload", execution.getExitStatus().getExitDescription());
        var outputs = Spring.steps(execution).stream().map(step -> step.getExecutionContext().getString("output"));
        assertEquals(List.of("내보냄", output), outputs.map(String::strip).toList());
    }

    @Test
    void springReadsEveryTypeOfParameterAndComputesTheSameKey() throws Exception {
        pitcher.run(0, "run-job nightly", ALL_ARGUMENTS);
        pitcher.run(0, "run-job nightly note=x,string,false");

        var executions = spring.executions("nightly");
        assertEquals(spelledOut(ALL_PARAMETERS), spelledOut(executions.get(0).getJobParameters()));
        var springsKeys = Stream.of(ALL_PARAMETERS, new JobParameters()).map(new DefaultJobKeyGenerator()::generateKey);
        assertEquals(springsKeys.toList(), keys());
    }

    @Test
    void springIsRefusedAnInstanceThatPitcherCompleted() throws Exception {
        pitcher.run(0, "run-job nightly", ALL_ARGUMENTS);

        var identifying = new JobParameters(ALL_PARAMETERS.getIdentifyingParameters());
        assertThrows(JobInstanceAlreadyCompleteException.class, () -> spring.complete("nightly", identifying));
        assertEquals(List.of(COMPLETED), spring.history("nightly"));
    }

    @Test
    void pitcherIsRefusedAnInstanceThatSpringCompleted() throws Exception {
        createSpringsTables();
        spring.complete("nightly", ALL_PARAMETERS);
        spring.complete("pitch", ALL_PARAMETERS);

        for (String job : List.of("nightly", "pitch")) {
            pitcher.run(3, "run-job " + job, ALL_ARGUMENTS);
            assertEquals(List.of(COMPLETED), spring.history(job));
        }
    }

    @Test
    void springRestartsAnInstanceThatFailedInPitcher() throws Exception {
        pitcher.failNightly("full", "n=1,long");
        spring.complete("nightly", numbered(1));

        pitcher.run(0, "restart-failed");
        pitcher.run(3, "run-job nightly n=1,long");
        assertEquals(List.of(FAILED, RESTARTED), spring.history("nightly"));
        assertEquals(1, spring.repository.countJobInstances("nightly"));
    }

    @Test
    void pitcherRestartsAnInstanceThatFailedInSpringWhenItIsNamed() throws Exception {
        createSpringsTables();
        spring.fail("nightly", numbered(1));
        pitcher.run(0, "run-job nightly n=1,long");

        assertThrows(JobInstanceAlreadyCompleteException.class, () -> spring.complete("nightly", numbered(1)));
        assertEquals(List.of(FAILED, RESTARTED), spring.history("nightly"));
        assertEquals(1, spring.repository.countJobInstances("nightly"));
    }

    @Test
    void aRestartByPitcherKeepsTheTypesInSpringsContext() throws Exception {
        createSpringsTables();
        var failed = spring.fail("nightly", numbered(1));
        failed.getExecutionContext().putLong("offset", 7);
        failed.getExecutionContext().put("day", LocalDate.of(2025, 1, 15));
        spring.repository.updateExecutionContext(failed);
        pitcher.failNightly("full", "n=1,long");

        var inherited = spring.complete("nightly", numbered(1)).getExecutionContext();
        assertEquals(7L, inherited.get("offset"));
        assertEquals(LocalDate.of(2025, 1, 15), inherited.get("day"));
    }

    @Test
    void bothLaunchAtOnceInPitchersTables() throws Exception {
        pitcher.run(0, "restart-failed"); // creates them
        bothLaunchAtOnce();
    }

    @Test
    void bothLaunchAtOnceInSpringsTables() throws Exception {
        createSpringsTables();
        bothLaunchAtOnce();
    }

    private void bothLaunchAtOnce() throws Exception {
        int cycles = 20;
        pitcher.configure("max_queue_size = 1\n"); // a cycle for each row
        pitcher.enqueue(Collections.nCopies(cycles, "hello").toArray(String[]::new));
        // Spring launches freely, and each cycle waits for one of its jobs, so they interleave on any machine.
        var launches = new Phaser(1);
        pitcher.beforeEachReply = () -> launches.awaitAdvance(launches.getPhase());
        var springsJobs = new FutureTask<>(() -> {
            int count = 0;
            try {
                do {
                    spring.complete("billing", numbered(++count));
                } while (launches.arrive() >= 0);
            } finally {
                launches.forceTermination();
            }
            return count;
        });
        new Thread(springsJobs).start();
        try {
            pitcher.run(0, "run-job pitch");
        } finally {
            launches.forceTermination();
        }

        // An id that was drawn twice would have broken a primary key, and so a run.
        int jobs = springsJobs.get();
        assertEquals(Collections.nCopies(jobs, COMPLETED), spring.history("billing"));
        assertEquals(Collections.nCopies(cycles, CYCLE), spring.history("pitch"));
        assertEquals(jobs + cycles, pitcher.json("executions --limit 100000").size());
    }

    @Test
    void pitcherReadsSpringsExecutionsWithJsonContexts() throws Exception {
        JsonNode context = pitcherReadsAnExecutionOf(spring).at("/steps/0/context");
        assertEquals("서울", context.get("city").asString());
        assertEquals(7, context.get("offset").asInt());
    }

    @Test
    void pitcherReadsSpringsExecutionsWithoutTheirJavaSerialisedContexts() throws Exception {
        JsonNode shown = pitcherReadsAnExecutionOf(new Spring(database, new DefaultExecutionContextSerializer()));
        assertEquals("{}", shown.at("/steps/0/context").toString());
    }

    private JsonNode pitcherReadsAnExecutionOf(Spring writer) throws Exception {
        createSpringsTables();
        // pitcher cannot launch with a java.util.Date, but must still show one.
        var parameters = new JobParametersBuilder().addString("지역", "서울").addDate("at", new Date(0), false);
        JobExecution failed = writer.fail("billing", parameters.toJobParameters());

        assertContains("billing  at=1970-01-01T00:00:00Z 지역=서울  FAILED", pitcher.run(0, "executions billing"));
        String details = pitcher.run(0, "show " + failed.getId());
        assertContains("at=1970-01-01T00:00:00Z (java.util.Date, not identifying)", details);
        assertContains("IllegalStateException: 디스크 가득 참", details);
        JsonNode shown = pitcher.json("show " + failed.getId());
        var stored = writer.repository.getJobExecution(failed.getId());
        assertEquals(stored.getStartTime(), LocalDateTime.parse(shown.get("start_time").asString()));
        assertEquals(7, shown.at("/steps/0/counters/write").asInt());
        assertEquals("FAILED", shown.at("/steps/1/status").asString());
        return shown;
    }

    @Test
    void pitcherUsesTheKeysAndTheCounterOfSpringBatch5InItsTables() throws Exception {
        try (var five = new SpringFive()) {
            five.createTables(database);
            var counter = new DefaultDataFieldMaxValueIncrementerFactory(database.pool)
                    .getIncrementer(server.name(), "BATCH_JOB_SEQ");
            assertEquals(1, counter.nextLongValue());

            pitcher.run(0, "run-job nightly", ALL_ARGUMENTS);
            pitcher.run(3, "run-job nightly", ALL_ARGUMENTS);
            pitcher.enqueue("hello");
            pitcher.run(0, "run-job pitch n=1,long");

            assertEquals(List.of(five.key(ALL_PARAMETERS), five.key(numbered(1))), keys());
            assertEquals(List.of(2L, 3L), instances("JOB_INSTANCE_ID", Long.class));
            assertEquals(4, counter.nextLongValue());
        }
    }

    @Test
    void pitcherNeitherRestartsNorPrunesSpringsInstances() throws Exception {
        createSpringsTables();
        // Even under the name of one of pitcher's jobs, an instance is Spring's.
        var jobs = List.of("billing", "pitch", "nightly");
        for (String job : jobs) {
            spring.complete(job, numbered(1));
            spring.fail(job, numbered(2));
            spring.leaveStarted(job, numbered(3));
        }
        var springsRows = rowsUpTo(9);
        pitcher.enqueue("hello");
        pitcher.run(0, "run-job pitch");
        pitcher.run(0, "run-job nightly");
        var expiring = List.of(spring.executions("pitch").get(3), spring.executions("nightly").get(3));

        pitcher.configure("[retention]\ncycles = '1s'\ninstances = '1s'\n");
        Thread.sleep(1100); // Waiting longer changes nothing.
        pitcher.run(0, "restart-failed");
        pitcher.run(2, "restart-failed billing");
        pitcher.run(2, "run-job billing n=2,long");
        pitcher.run(4, "run-job nightly n=3,long");
        pitcher.enqueue("hello");
        pitcher.run(0, "run-job pitch");
        pitcher.run(0, "run-job nightly");

        for (JobExecution own : expiring) {
            assertNull(spring.repository.getJobInstance(own.getJobInstance().getId()), "pitcher prunes its own");
        }
        assertEquals(springsRows, rowsUpTo(9));
        for (String job : jobs) {
            assertEquals(List.of(COMPLETED, FAILED, STARTED), spring.history(job).subList(0, 3));
        }
    }

    @Test
    void runJobWithNoParametersLeavesSpringsFailedInstanceAlone() throws Exception {
        createSpringsTables();
        spring.fail("nightly", numbered(1));
        pitcher.run(0, "run-job nightly");

        assertEquals(List.of(FAILED, COMPLETED), spring.history("nightly"));
    }

    private void createSpringsTables() {
        database.run(JobExecution.class.getResource("/" + database.springScript()));
    }

    private List<String> keys() {
        return instances("JOB_KEY", String.class);
    }

    private <T> List<T> instances(String column, Class<T> type) {
        String query = "SELECT " + column + " FROM BATCH_JOB_INSTANCE ORDER BY JOB_INSTANCE_ID";
        return database.sql.queryForList(query, type);
    }

    /** All that the six tables hold about the first instances, later executions of them included. */
    private List<?> rowsUpTo(int lastInstance) {
        return database.sql.query("""
                SELECT * FROM BATCH_JOB_INSTANCE
                LEFT JOIN BATCH_JOB_EXECUTION USING (JOB_INSTANCE_ID)
                LEFT JOIN BATCH_JOB_EXECUTION_PARAMS USING (JOB_EXECUTION_ID)
                LEFT JOIN BATCH_JOB_EXECUTION_CONTEXT USING (JOB_EXECUTION_ID)
                LEFT JOIN BATCH_STEP_EXECUTION USING (JOB_EXECUTION_ID)
                LEFT JOIN BATCH_STEP_EXECUTION_CONTEXT USING (STEP_EXECUTION_ID)
                WHERE JOB_INSTANCE_ID <= ? ORDER BY JOB_INSTANCE_ID, STEP_EXECUTION_ID
                """, (row, number) -> {
            var cells = new ArrayList<String>();
            for (int column = 1; column <= row.getMetaData().getColumnCount(); column++) {
                cells.add(row.getString(column));
            }
            return cells;
        }, lastInstance);
    }

    private static JobParameters numbered(long n) {
        return new JobParametersBuilder().addLong("n", n).toJobParameters();
    }

    /** An argument of pitcher's, and the parameter that it is in Spring. */
    @SuppressWarnings("unchecked")
    private static <T> Map.Entry<String, JobParameter<?>> parameter(String argument, T value) {
        var type = (Class<T>) value.getClass();
        boolean identifying = !argument.endsWith(",false");
        return Map.entry(argument, new JobParameter<>(argument.split("=")[0], value, type, identifying));
    }

    /** Spring's own `equals` compares only the names. */
    private static Set<String> spelledOut(JobParameters parameters) {
        return parameters.parameters().stream().map(JobParameter::toString).collect(Collectors.toSet());
    }

    private static String counters(StepExecution step) {
        return "%d read, %d written, %d skipped"
                .formatted(step.getReadCount(), step.getWriteCount(), step.getSkipCount());
    }

    private static void assertContains(String part, String text) {
        assertTrue(text.contains(part), () -> "no `" + part + "` in: " + text);
    }
}
