// A cpufreq driver with no hardware behind it: three policies (CPUs 0-3, 4-6, 7) of three steps each.
#include <linux/cpufreq.h>
#include <linux/module.h>

static bool fast;
module_param(fast, bool, 0444);
MODULE_PARM_DESC(fast, "Let schedutil switch from scheduler context, as on most phones");

#define STEPS(low, middle, high) \
	{ { .frequency = low }, { .frequency = middle }, { .frequency = high }, { .frequency = CPUFREQ_TABLE_END } }

static struct cpufreq_frequency_table steps_khz[3][4] = {
	STEPS(300000, 900000, 1800000),
	STEPS(400000, 1200000, 2400000),
	STEPS(500000, 1500000, 3000000),
};
static unsigned int current_khz[3] = { 300000, 400000, 500000 };

static int cluster_of(unsigned int cpu)
{
	return cpu < 4 ? 0 : cpu < 7 ? 1 : 2;
}

static unsigned int rig_get(unsigned int cpu)
{
	return current_khz[cluster_of(cpu)];
}

static unsigned int rig_fast_switch(struct cpufreq_policy *policy, unsigned int khz)
{
	current_khz[cluster_of(policy->cpu)] = khz;
	return khz;
}

static int rig_target_index(struct cpufreq_policy *policy, unsigned int index)
{
	rig_fast_switch(policy, policy->freq_table[index].frequency);
	return 0;
}

static int rig_init(struct cpufreq_policy *policy)
{
	int cpu;

	for_each_possible_cpu(cpu)
		if (cluster_of(cpu) == cluster_of(policy->cpu))
			cpumask_set_cpu(cpu, policy->cpus);
	policy->freq_table = steps_khz[cluster_of(policy->cpu)];
	policy->cpuinfo.transition_latency = NSEC_PER_MSEC;
	policy->fast_switch_possible = fast;
	policy->dvfs_possible_from_any_cpu = true;
	return 0;
}

static struct cpufreq_driver rig_driver = {
	.name = "rigfreq",
	.init = rig_init,
	.get = rig_get,
	.verify = cpufreq_generic_frequency_table_verify,
	.target_index = rig_target_index,
	.fast_switch = rig_fast_switch,
	.attr = cpufreq_generic_attr,
};
module_driver(rig_driver, cpufreq_register_driver, cpufreq_unregister_driver);

MODULE_DESCRIPTION("Three pretend cpufreq policies for tests");
MODULE_LICENSE("Dual MIT/GPL");
