# A head, and up to four GPU workers that start on demand:  ray up cluster/aws.yaml
# Fill in each value in capitals. No node gets a public address, so run this from inside the VPC.
cluster_name: expert-gate
max_workers: 4
auth_mode: token  # `ray up` sends this machine's token to every node, and makes one if there is none
idle_timeout_minutes: 10

provider:
  type: aws
  region: REGION
  use_internal_ips: true
  cache_stopped_nodes: false  # a stopped node would keep its disk, and any data on it

auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/expert-gate
  container_name: expert-gate

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # so that no training runs here
    node_config:
      <<: &common
        ImageId: AMI_WITH_DOCKER_AND_NVIDIA_DRIVERS
        SubnetIds: [PRIVATE_SUBNET]
        # Left to itself, the launcher makes a group that opens SSH to every address.
        SecurityGroupIds: [GROUP_OPEN_TO_ITSELF_AND_TO_YOUR_SSH]
        IamInstanceProfile: {Name: ROLE_FOR_THE_BUCKET_AND_FOR_STARTING_WORKERS}
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, Encrypted: true}}
      InstanceType: m7i.2xlarge
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *common
      InstanceType: g6.2xlarge

# The image has all that is needed.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; AWS_REGION=REGION ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; AWS_REGION=REGION ray start --address=$RAY_HEAD_IP:6379
