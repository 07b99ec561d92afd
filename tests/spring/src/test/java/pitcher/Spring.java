package pitcher;

import java.time.LocalDateTime;
import java.util.Comparator;
import java.util.List;
import org.springframework.batch.core.BatchStatus;
import org.springframework.batch.core.configuration.support.MapJobRegistry;
import org.springframework.batch.core.job.JobExecution;
import org.springframework.batch.core.job.builder.JobBuilder;
import org.springframework.batch.core.job.parameters.JobParameters;
import org.springframework.batch.core.launch.support.TaskExecutorJobOperator;
import org.springframework.batch.core.repository.ExecutionContextSerializer;
import org.springframework.batch.core.repository.JobRepository;
import org.springframework.batch.core.repository.dao.JacksonExecutionContextStringSerializer;
import org.springframework.batch.core.repository.support.JdbcJobRepositoryFactoryBean;
import org.springframework.batch.core.step.StepExecution;
import org.springframework.batch.core.step.builder.StepBuilder;
import org.springframework.batch.core.step.tasklet.Tasklet;
import org.springframework.batch.infrastructure.item.ExecutionContext;
import org.springframework.batch.infrastructure.repeat.RepeatStatus;
import org.springframework.jdbc.support.JdbcTransactionManager;

/** Spring Batch 6, with its defaults but for the serializer. Its jobs have the steps of pitcher's `nightly`. */
final class Spring {
    private static final Tasklet EXPORT = (contribution, chunk) -> {
        contribution.incrementWriteCount(7);
        contribution.getStepExecution().getExecutionContext().putString("city", "서울");
        contribution.getStepExecution().getExecutionContext().putLong("offset", 7);
        return RepeatStatus.FINISHED;
    };

    final JobRepository repository;
    private final JdbcTransactionManager transactions;
    private final TaskExecutorJobOperator operator = new TaskExecutorJobOperator();

    Spring(Database database) throws Exception {
        this(database, new JacksonExecutionContextStringSerializer());
    }

    Spring(Database database, ExecutionContextSerializer serializer) throws Exception {
        transactions = new JdbcTransactionManager(database.pool);
        var factory = new JdbcJobRepositoryFactoryBean();
        factory.setDataSource(database.pool);
        factory.setTransactionManager(transactions);
        factory.setSerializer(serializer);
        factory.afterPropertiesSet();
        repository = factory.getObject();
        operator.setJobRepository(repository);
        operator.setJobRegistry(new MapJobRegistry());
        operator.afterPropertiesSet();
    }

    JobExecution complete(String job, JobParameters parameters) throws Exception {
        return launch(job, parameters, (contribution, chunk) -> RepeatStatus.FINISHED);
    }

    JobExecution fail(String job, JobParameters parameters) throws Exception {
        return launch(job, parameters, (contribution, chunk) -> {
            throw new IllegalStateException("디스크 가득 참");
        });
    }

    /** Leaves the rows of a job that is in its first step. */
    JobExecution leaveStarted(String job, JobParameters parameters) {
        var instance = repository.createJobInstance(job, parameters);
        var execution = repository.createJobExecution(instance, parameters, new ExecutionContext());
        execution.setStatus(BatchStatus.STARTED);
        execution.setStartTime(LocalDateTime.now());
        repository.update(execution);
        var step = repository.createStepExecution("export", execution);
        step.setStatus(BatchStatus.STARTED);
        repository.update(step);
        return execution;
    }

    /** Those of all instances, the oldest first. */
    List<JobExecution> executions(String job) {
        return repository.findJobInstances(job).stream()
                .flatMap(instance -> repository.getJobExecutions(instance).stream())
                .sorted(Comparator.comparing(JobExecution::getId))
                .toList();
    }

    /** Such as "FAILED: export COMPLETED, upload FAILED", for each execution. */
    List<String> history(String job) {
        return executions(job).stream().map(execution -> {
            var steps = steps(execution).stream().map(step -> step.getStepName() + " " + step.getStatus());
            return execution.getStatus() + ": " + String.join(", ", steps.toList());
        }).toList();
    }

    static List<StepExecution> steps(JobExecution execution) {
        return execution.getStepExecutions().stream().sorted(Comparator.comparing(StepExecution::getId)).toList();
    }

    private JobExecution launch(String name, JobParameters parameters, Tasklet upload) throws Exception {
        var job = new JobBuilder(name, repository)
                .start(new StepBuilder("export", repository).tasklet(EXPORT, transactions).build())
                .next(new StepBuilder("upload", repository).tasklet(upload, transactions).build())
                .build();
        return operator.start(job, parameters);
    }
}
